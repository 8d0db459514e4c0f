"""Double backward: a `*_grad` operator gets its own gradient from its formula in plain PyTorch.

The first backward pass still runs the kernel. Autograd records that call only under `create_graph`,
and the formula runs only when the result is differentiated again.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.core import torch_private
from opkiln.core.contract import Backward, Gradient
from opkiln.core.dtypes import widened
from opkiln.core.signature import as_tuple


def by_autograd(formula: Callable[..., Any], constants: tuple[str, ...] = ()) -> Gradient:
    """Differentiate `formula`, which takes an operator's arguments and gives its results.

    It gets 16-bit tensors as float32, and need not round its results. The `constants` are saved
    statistics. They get no gradient, so the formula must compute again whatever varies in them.
    """
    names = list(inspect.signature(formula).parameters)
    fixed = [names.index(name) for name in constants]

    def rule(b: Backward) -> list[Tensor | None]:
        varied = [at for at, needed in enumerate(b.needed) if needed and at not in fixed]
        used = [at for at, grad in enumerate(b.grads) if grad is not None]

        def of_varied(*values: Tensor) -> tuple[Tensor, ...]:
            given = dict(zip(varied, values, strict=True))
            tensors = (given.get(at, x) for at, x in enumerate(b.saved))
            wide = (x if x is None else x.to(widened(x.dtype)) for x in tensors)
            results = as_tuple(formula(*wide, *b.attributes))
            return tuple(results[at].to(b.grads[at].dtype) for at in used)

        inputs, grads = [b.saved[at] for at in varied], [b.grads[at] for at in used]
        found = iter(vjp(of_varied, inputs, grads) if varied else ())
        return [next(found) if at in varied else None for at in range(len(b.saved))]

    return Gradient(rule, saves_inputs=True)


def vjp(function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> Any:
    """Return the gradient of each input, given that of each of the function's results."""
    # Only torch.func works inside its own transforms, but it refuses hooks on saved tensors.
    if torch_private.are_transforms_active():
        return torch.func.vjp(lambda *xs: as_tuple(function(*xs)), *inputs)[1](tuple(grads))
    with torch.enable_grad():
        # Views keep the derivatives partial, even if one input was computed from another.
        own = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
        results = as_tuple(function(*own))
    live = [at for at, result in enumerate(results) if result.requires_grad]
    return torch.autograd.grad(
        [results[at] for at in live],
        own,
        [grads[at] for at in live],
        create_graph=torch.is_grad_enabled(),
        materialize_grads=True,
    )
