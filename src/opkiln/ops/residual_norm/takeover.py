"""When `residual_norm` replaces a norm and what surrounds it.

With dropout, ours removes other elements than PyTorch's. So, as in attention's takeover, the rule
must not ask whether the call trains.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import (
    GPU_BOUND,
    SCATTERED,
    Situation,
    Takeover,
    power,
)
from opkiln.ops.residual_norm import RESIDUAL_NORM, residual_norm

_NARROWEST, _WIDEST, _VECTOR = 256, 8192, 8


def _why_not(at: Situation, x: TensorInfo, *rest: Any) -> str | None:
    (branch, weight, bias), (_, centered, dropout_p, narrow, shapes) = rest[:3], rest[3:]
    if at.on_cpu:
        return "it has no kernel for the CPU"
    RESIDUAL_NORM.infer(x, branch, weight, bias, None, 0.0, centered, 0.0, narrow)
    if shapes not in ((), (x.shape[-1:],)):
        return "it is not along the last dimension alone"
    if not x.has_layout("contiguous"):
        return SCATTERED
    if at.autocast and x.dtype != torch.float32:
        return "autocast would widen the norm"
    if not 0 <= dropout_p < 1:
        return "its dropout keeps nothing"
    width = x.shape[-1]
    if not _NARROWEST <= width <= _WIDEST or width % _VECTOR:
        return (
            f"only rows of {_NARROWEST} to {_WIDEST}, in multiples of {_VECTOR}, are known to gain"
        )
    return None


def _run(x: Tensor, branch: Tensor | None, weight: Any, bias: Any, *options: Any) -> Any:
    eps, centered, dropout_p, narrow, keeps_sum, saves_copy = options
    return residual_norm(
        *(x, branch, weight, bias, eps),
        centered=centered,
        dropout_p=dropout_p,
        keeps_sum=keeps_sum,
        narrow=narrow,
        saves_copy=saves_copy,
    )


_ROW = (
    "dropout, the residual sum, a norm and autocast's cast, as one kernel",
    "never",
    f"from {power(GPU_BOUND)}, on rows of {_NARROWEST} to {_WIDEST} in multiples of {_VECTOR}",
)
AROUND_NORM = Takeover("residual_norm", _run, _why_not, _ROW)
TAKEOVERS = [AROUND_NORM]
