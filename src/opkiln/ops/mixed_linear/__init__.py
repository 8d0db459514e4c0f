"""mixed_linear: a linear layer with float32 parameters under autocast, as one call for each pass.

PyTorch records a cast of the weight, a cast of the bias and the product, and casts both gradients
back. The host cannot make that many calls as fast as a GPU runs them. Only `accelerate` uses this.
"""

import torch
from torch import Tensor
from torch.nn import Parameter

from opkiln.core.contract import Backward, Gradient, Operator
from opkiln.core.dtypes import dtype_names
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import UNWANTED, check_given
from opkiln.ops.common.double_backward import by_autograd
from opkiln.ops.matmul import LINEAR, linear


def mixed_linear(x: Tensor, weight: Tensor, bias: Tensor | None, is_transposed: bool) -> Tensor:
    """Return `linear(x, weight, bias)`. With `is_transposed`, the weight is (inputs, outputs)."""
    device = "cuda" if x.is_cuda else "cpu"
    is_master = type(weight) is Parameter and weight.dtype is torch.float32 and weight.requires_grad
    is_master = is_master and (bias is None or bias.dtype is torch.float32)
    if not (is_master and torch.is_autocast_enabled(device) and torch.is_grad_enabled()):
        return linear(x, weight.mT if is_transposed else weight, bias)
    if x.dtype is not (dtype := torch.get_autocast_dtype(device)):
        x = x.to(dtype)
    return call(MIXED_LINEAR, (x, weight, bias), (), (is_transposed,), None, None)[0]


def _result(x: TensorInfo, weight: TensorInfo, is_transposed: bool) -> TensorInfo:
    shape = weight.shape[::-1] if is_transposed else weight.shape
    LINEAR.infer(x, dense(shape, x.dtype), None, None)
    return dense((*x.shape[:-1], shape[0]), x.dtype)


def _infer(
    x: TensorInfo, weight: TensorInfo, bias: TensorInfo | None, is_transposed: bool
) -> list[TensorInfo]:
    if x.dtype.itemsize != 2 or weight.dtype != torch.float32:
        given = dtype_names([x.dtype, weight.dtype])
        raise OpkilnError(f"x must have 16 bits and the weight be float32, got {given}")
    y = _result(x, weight, is_transposed)
    if bias:
        check_given("bias", bias, dense(y.shape[-1:], torch.float32))
    return [y, dense(weight.shape, x.dtype)]


def _infer_grad(
    dy: TensorInfo,
    x: TensorInfo,
    narrow: TensorInfo,
    is_transposed: bool,
    for_x: bool,
    for_bias: bool,
) -> list[TensorInfo]:
    check_given("dy", dy, _result(x, narrow, is_transposed))
    return [
        dense(x.shape, x.dtype) if for_x else UNWANTED,
        dense(narrow.shape, torch.float32),
        dense(dy.shape[-1:], torch.float32) if for_bias else UNWANTED,
    ]


def _gradient(b: Backward) -> list[Tensor | None]:
    (dy, dnarrow), (for_x, _, for_bias) = b.grads, b.needed
    if dy is None:
        return [None, dnarrow, None]
    dx, dweight, dbias = b.run(GRAD, dy, *b.saved, *b.attributes, for_x, for_bias)
    if dnarrow is not None:  # A double backward reaches the weight through its 16-bit copy.
        dweight = dweight + dnarrow
    return [dx if for_x else None, dweight, dbias if for_bias else None]


def _grad_formula(
    dy: Tensor, x: Tensor, narrow: Tensor, is_transposed: bool, *_: bool
) -> tuple[Tensor, ...]:
    rows, inputs = dy.reshape(-1, dy.shape[-1]), x.reshape(-1, x.shape[-1])
    if is_transposed:
        return dy @ narrow.mT, inputs.mT @ rows, rows.sum(0)
    return dy @ narrow, rows.mT @ inputs, rows.sum(0)


MIXED_LINEAR = declare(
    Operator(
        "_mixed_linear",
        "(Tensor x, Tensor weight, Tensor? bias, bool is_transposed) -> (Tensor, Tensor)",
        _infer,
        output_names=("y", "narrow"),
        gradient=Gradient(_gradient, saves=("x", "narrow")),
    ),
    __name__,
)
GRAD: Operator = declare(
    Operator(
        "_mixed_linear_grad",
        "(Tensor dy, Tensor x, Tensor narrow, bool is_transposed, bool for_x, bool for_bias) "
        "-> (Tensor, Tensor, Tensor)",
        _infer_grad,
        output_names=("dx", "dweight", "dbias"),
        gradient=by_autograd(_grad_formula),
    ),
    __name__,
)
