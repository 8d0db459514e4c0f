"""When `max_pool2d` replaces PyTorch's."""

from typing import Any

import torch
import torch.nn.functional as F

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import (
    GPU_BOUND,
    NO_FASTER,
    TOO_SMALL,
    Request,
    Situation,
    Takeover,
    power,
)
from opkiln.ops.max_pool2d import MAX_POOL2D, max_pool2d, window_options

_LEAST, _WIDEST = 2**15, 3


def _why_not(at: Situation, x: TensorInfo, *options: Any) -> str | None:
    window = window_options(*options[:-1])
    MAX_POOL2D.infer(x, *window)
    if x.numel < (_LEAST if at.on_cpu else GPU_BOUND) or x.shape[-1] < 8:
        return TOO_SMALL
    if max(window[0]) > _WIDEST:
        return f"only windows of up to {_WIDEST} x {_WIDEST} have been measured to gain"
    if x.has_layout("contiguous"):
        return None
    return None if x.has_layout("channels_last") and not (at.on_cpu and at.trains) else NO_FASTER


def _pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Request:
    return Request((input,), (kernel_size, stride, padding, dilation, ceil_mode, return_indices))


def _with_indices(*arguments: Any, **named: Any) -> Request:
    tensors, options = _pool(*arguments, **named)
    return Request(tensors, (*options[:-1], True))


_ROW = (
    f"`max_pool2d` with windows of up to {_WIDEST} x {_WIDEST}",
    f"from {power(_LEAST)}",
    f"from {power(GPU_BOUND)}",
)
_CALLS = {F.max_pool2d: _pool, torch.max_pool2d: _pool, F.max_pool2d_with_indices: _with_indices}
TAKEOVERS = [Takeover("max_pool2d", max_pool2d, _why_not, _ROW, _CALLS)]
