"""`linear(swiglu(gate, up))`, which does not save the SwiGLU's result.

That result is a fifth of what a Llama layer keeps for its backward pass.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Operator
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike
from opkiln.ops.common.double_backward import vjp
from opkiln.ops.common.pointwise_variants import elementwise
from opkiln.ops.glu import SWIGLU_PAIR, swiglu


def swiglu_linear(gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    layer = (each if each is None else each.to(gate.dtype) for each in (weight, bias))
    return _SwigluLinear.apply(gate, up, *layer)


class _SwigluLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return F.linear(swiglu(gate, up), weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        gate, up, weight = ctx.saved_tensors
        if torch.is_grad_enabled():  # A double backward needs steps that autograd can follow.
            hidden = swiglu(gate, up)
            dgate, dup = vjp(swiglu, (gate, up), (dy @ weight,))
        else:
            tensors = (dy @ weight, gate, up)
            dgate, dup, hidden = call(_GRAD_AND_RESULT, tensors, (), (), None, None)
        rows = dy.reshape(-1, dy.shape[-1])
        dweight = rows.mT @ hidden.reshape(-1, hidden.shape[-1])
        return dgate, dup, dweight, rows.sum(0) if ctx.needs_input_grad[3] else None


def _infer(grad: TensorInfo, gate: TensorInfo, up: TensorInfo) -> list[Any]:
    result: Any = SWIGLU_PAIR.infer(gate, up)
    check_alike(grad, result)
    return [result] * 3


_SCHEMA = "(Tensor grad, Tensor gate, Tensor up) -> (Tensor, Tensor, Tensor)"
_GRAD_AND_RESULT = declare(
    Operator("_swiglu_and_its_grad", _SCHEMA, _infer),
    None,
    **elementwise((Path(__file__).with_name("glu.h"), "SwigluGradAndResult")),
)
