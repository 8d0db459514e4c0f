"""A linear layer with float32 parameters under autocast, as one step of autograd.

PyTorch records a cast of the weight, a cast of the bias and the product, and casts both gradients
back. The host cannot make that many calls as fast as a GPU runs them. Only `accelerate` uses this.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from opkiln.dispatch import call
from opkiln.ops.matmul import LINEAR, MATMUL, linear
from opkiln.ops.reduce import SUM

VECTOR = 8  # cuBLAS reaches the tensor cores' speed only with rows of whole 16-byte vectors.


def mixed_linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    """Return `linear(x, weight, bias)`. With `is_transposed`, the weight is (inputs, outputs)."""
    device = "cuda" if x.is_cuda else "cpu"
    is_master = type(weight) is Parameter and weight.dtype is torch.float32 and weight.requires_grad
    if not (is_master and torch.is_autocast_enabled(device) and torch.is_grad_enabled()):
        return linear(x, weight.mT if is_transposed else weight, bias)
    if x.dtype is not (dtype := torch.get_autocast_dtype(device)):
        x = x.to(dtype)
    torch.set_autocast_enabled(device, False)
    try:
        return _apply(x, weight, bias, is_transposed)
    finally:
        torch.set_autocast_enabled(device, True)


class _MixedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, is_transposed: bool) -> Tensor:
        narrow = weight.to(dtype=x.dtype)
        narrow = narrow.mT if is_transposed else narrow
        ctx.master, ctx.is_transposed = weight, is_transposed
        ctx.save_for_backward(x, narrow)
        tensors = (x, narrow, None if bias is None else bias.to(dtype=x.dtype))
        return call(LINEAR, tensors, (), (None,), None, None)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        (x, narrow), (for_x, _, for_bias, _) = ctx.saved_tensors, ctx.needs_input_grad
        columns, depth = narrow.shape
        if is_recorded := torch.is_grad_enabled():  # A double backward needs the way to the master.
            narrow = (ctx.master.mT if ctx.is_transposed else ctx.master).to(x.dtype)
        dx = call(MATMUL, (dy, narrow), (), (), None, None) if for_x else None
        dy, x = dy.reshape(-1, columns), x.reshape(-1, depth)
        factors = (x.mT, dy) if ctx.is_transposed else (dy.mT, x)
        if x.is_cuda and not (is_recorded or columns % VECTOR or depth % VECTOR):
            dweight = torch.mm(factors[0], factors[1], torch.float32)  # This spares a cast.
        else:
            dweight = call(MATMUL, factors, (), (), None, None)
        dbias = call(SUM, (dy,), (), ((0,), False), None, None) if for_bias else None
        return dx, dweight, dbias, None


# This skips what `Function.apply` does for torch.func, under which `accelerate` takes nothing.
_apply = super(torch.autograd.Function, _MixedLinear).apply
