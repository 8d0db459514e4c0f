"""Turn a function of tensors into a job that runs its forward pass, or both of its passes."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def job(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], backward: bool, dtype: torch.dtype
) -> Callable[[], tuple[Tensor, ...]]:
    """Return a job that gives the result and, if asked, the gradients of the first three inputs.

    The incoming gradient is rounded to `dtype`, so that wider inputs get the same one.
    """
    if not backward:
        return lambda: (function(*inputs),)
    leaves = [x.detach().requires_grad_() for x in inputs[:3]]
    with torch.no_grad():
        like = function(*inputs)
    generator = torch.Generator(like.device).manual_seed(1)
    noise = torch.randn(like.shape, generator=generator, device=like.device)
    grad = torch.empty_like(like).copy_(noise.to(dtype))

    def both_passes() -> tuple[Tensor, ...]:
        result = function(*leaves, *inputs[3:])
        return result, *torch.autograd.grad(result, leaves, grad)

    return both_passes
