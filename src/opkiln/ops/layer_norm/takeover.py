"""When `layer_norm` replaces PyTorch's, or the formula spelled out."""

from typing import Any

import torch
import torch.nn.functional as F

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import (
    GPU_BOUND,
    NO_FASTER,
    Formula,
    Request,
    Situation,
    Takeover,
    power,
)
from opkiln.ops.layer_norm import LAYER_NORM, layer_norm

_LEAST, _SHORTEST_ON_CPU = 2**19, 256


def _why_not(
    at: Situation, x: TensorInfo, weight: Any, bias: Any, eps: float, shape: Any = None
) -> str | None:
    if shape not in (None, x.shape[-1:]):
        return "it is not along the last dimension alone"
    LAYER_NORM.infer(x, weight, bias)
    if at.steps == 1 and at.on_cpu and x.shape[-1] < _SHORTEST_ON_CPU:
        return NO_FASTER
    return at.by_size(x, _LEAST)


def _run(x: Any, weight: Any, bias: Any, eps: float, shape: Any = None) -> torch.Tensor:
    return layer_norm(x, weight, bias, eps)


def _call(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Request:
    return Request((input, weight, bias), (eps, normalized_shape))


_ROW = (
    "`layer_norm` along the last dimension",
    f"rows of {_SHORTEST_ON_CPU} or more, from {power(_LEAST)}",
    f"from {power(GPU_BOUND)}",
)
_FORMULA = Formula(
    lambda x, weight, bias, eps: F.layer_norm(x, weight.shape, weight, bias, eps),
    tensors=3,
    vectors=2,
    options=lambda numbers: [(eps,) for eps in numbers],
)
_CALLS = {F.layer_norm: _call, torch.layer_norm: _call}
TAKEOVERS = [Takeover("layer_norm", _run, _why_not, _ROW, _CALLS, _FORMULA, saves=(0,))]
