"""When `softmax` replaces PyTorch's."""

from typing import Any

import torch.nn.functional as F

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import (
    GPU_BOUND,
    NO_FASTER,
    Request,
    Situation,
    Takeover,
    along,
    function_and_method,
    power,
    why_not_along,
)
from opkiln.ops.softmax import softmax

_LEAST, _LEAST_IN_TRAINING = 2**17, 2**19
# PyTorch's GPU kernel for rows of up to 1024 holds them in registers, as ours does.
_SHORTEST_ON_CPU, _SHORTEST_ON_GPU = 128, 2048


def _why_not(at: Situation, x: TensorInfo, dim: int, dtype: Any) -> str | None:
    if at.autocast and dtype:
        return "it names a dtype under autocast"
    reason = why_not_along(x, dim, dtype) or at.by_size(
        x, _LEAST_IN_TRAINING if at.trains else _LEAST
    )
    shortest = _SHORTEST_ON_CPU if at.on_cpu else _SHORTEST_ON_GPU
    return reason or (NO_FASTER if x.shape[dim] < shortest else None)


def _functional(input: Any, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Request:
    return along(input, dim, dtype)


_ROW = (
    "`softmax`",
    f"rows of {_SHORTEST_ON_CPU} or more, from {power(_LEAST)}; "
    f"in training, from {power(_LEAST_IN_TRAINING)}",
    f"rows of {_SHORTEST_ON_GPU} or more, from {power(GPU_BOUND)}",
)
_CALLS = {F.softmax: _functional, **function_and_method("softmax", along)}
TAKEOVERS = [Takeover("softmax", lambda x, dim, dtype: softmax(x, dim), _why_not, _ROW, _CALLS)]
