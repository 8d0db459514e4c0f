"""When `swiglu` and `geglu` replace an activation and a product."""

from typing import Any

import torch.nn.functional as F

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import GPU_BOUND, TOO_SMALL, Formula, Situation, Takeover, power
from opkiln.ops.glu import geglu, swiglu
from opkiln.ops.glu.with_linear import swiglu_linear
from opkiln.ops.matmul import LINEAR

_LEAST, _LEAST_IN_TRAINING, _LEAST_TO_SPARE = 2**13, 2**16, 2**24


def _why_not(at: Situation, first: TensorInfo, second: TensorInfo) -> str | None:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return "the two factors differ in shape or dtype"
    least = (_LEAST_IN_TRAINING if at.trains else _LEAST) if at.on_cpu else GPU_BOUND
    return TOO_SMALL if first.numel < least else None


def _why_not_with_linear(
    at: Situation, gate: TensorInfo, up: TensorInfo, *layer: Any
) -> str | None:
    weight, bias = map(at.lowered, layer)
    if at.on_cpu or gate.dtype.itemsize != 2 or not all(at.needs_grad[:3]):
        return "it spares memory only when a GPU trains the layer in 16 bits"
    LINEAR.infer(gate, weight, bias, None)
    return TOO_SMALL if gate.numel < _LEAST_TO_SPARE else _why_not(at, gate, up)


_ROW = (
    "`silu(gate) * up` or `gelu(gate) * up`, as one kernel",
    f"from {power(_LEAST)}; in training, from {power(_LEAST_IN_TRAINING)}",
    f"from {power(GPU_BOUND)}",
)
_SWIGLU = Formula(lambda gate, up: F.silu(gate) * up, tensors=2)
_GEGLU = Formula(lambda up, gate: up * F.gelu(gate), tensors=2)
_ROW_WITH_LINEAR = (
    "SwiGLU and the linear layer after it, without saving what lies between",
    "never",
    f"in 16 bits, from {power(_LEAST_TO_SPARE)}, if that layer is trained",
)
GATED_SILU = Takeover("swiglu", swiglu, _why_not, _ROW, formula=_SWIGLU, saves=(0, 1))
WITH_LINEAR = Takeover("swiglu_linear", swiglu_linear, _why_not_with_linear, _ROW_WITH_LINEAR)
TAKEOVERS = [
    GATED_SILU,
    WITH_LINEAR,
    Takeover("geglu", geglu, _why_not, formula=_GEGLU, saves=(0, 1)),
]
