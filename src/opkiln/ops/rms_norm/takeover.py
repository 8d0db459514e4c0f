"""When `rms_norm` replaces PyTorch's, or the formula that most language models spell out."""

from typing import Any

import torch
import torch.nn.functional as F

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import NO_FASTER, Formula, Request, Situation, Takeover, power
from opkiln.ops.rms_norm import RMS_NORM, rms_norm

_LEAST = 2**18


def _why_not(
    at: Situation, x: TensorInfo, weight: TensorInfo | None, eps: Any, shape: Any = None
) -> str | None:
    if weight is None or shape not in (None, weight.shape):
        return "it needs a weight, along the last dimension alone"
    if eps is None and x.dtype != torch.float32:
        return "the default eps is known only for float32"
    RMS_NORM.infer(x, weight, 0.0)
    if at.steps == 1 and not at.on_cpu:
        return "PyTorch fuses it on this device"
    if at.steps == 1 and (at.needs_grad == (False, True) or weight.dtype != x.dtype):
        return NO_FASTER
    return at.by_size(x, _LEAST)


def _run(x: Any, weight: Any, eps: float | None, shape: Any = None) -> torch.Tensor:
    return rms_norm(x, weight, torch.finfo(torch.float32).eps if eps is None else eps)


def _call(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Request:
    return Request((input, weight), (eps, normalized_shape))


_ROW = (
    "`F.rms_norm`, or RMSNorm spelled out",
    f"from {power(_LEAST)}",
    "only if it is spelled out",
)
_FORMULA = Formula(
    lambda x, weight, eps: F.rms_norm(x, weight.shape, weight, eps),
    tensors=2,
    vectors=1,
    options=lambda numbers: [(eps,) for eps in numbers],
)
_CALLS = {F.rms_norm: _call, torch.rms_norm: _call}
TAKEOVERS = [Takeover("rms_norm", _run, _why_not, _ROW, _CALLS, _FORMULA, saves=(0,))]
