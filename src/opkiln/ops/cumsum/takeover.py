"""When `cumsum` replaces PyTorch's."""

from typing import Any

import torch

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import (
    GPU_BOUND,
    NO_FASTER,
    Situation,
    Takeover,
    along,
    function_and_method,
    power,
    why_not_along,
)
from opkiln.ops.cumsum import cumsum

_LEAST = 2**17


def _why_not(at: Situation, x: TensorInfo, dim: int, dtype: Any) -> str | None:
    if reason := why_not_along(x, dim, dtype) or at.by_size(x, _LEAST):
        return reason
    return None if x.dtype == torch.float32 and x.strides[dim] == 1 else NO_FASTER


_ROW = ("`cumsum` along float32 rows", f"from {power(_LEAST)}", f"from {power(GPU_BOUND)}")
_CALLS = function_and_method("cumsum", along)
TAKEOVERS = [Takeover("cumsum", lambda x, dim, dtype: cumsum(x, dim), _why_not, _ROW, _CALLS)]
