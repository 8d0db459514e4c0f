"""PyTorch operators from the textbook kernel up to the hardware's limit.

Every operator takes three keywords:

- `backend`: "cuda", "triton", "bang" or "cpu". By default it follows the tensors' device. One of
  the first three with CPU tensors runs in its simulator.
- `variant`: a kernel's name, as `kernels()` lists them. By default a rule picks the fastest.
- `out`: a tensor of the result's shape and dtype to write to. It is refused when a gradient is
  needed.

The public interface is `__all__`, `opkiln.paddle` and `opkiln.authoring`; the rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from opkiln.core.errors import OpkilnError
from opkiln.core.registry import kernels
from opkiln.ops.activation import clip, leaky_relu, relu, sigmoid, silu
from opkiln.ops.add import add
from opkiln.ops.attention import attention
from opkiln.ops.copy import copy, reshape
from opkiln.ops.correlate import correlate
from opkiln.ops.cumsum import cumsum
from opkiln.ops.fnv1a import fnv1a
from opkiln.ops.glu import geglu, swiglu
from opkiln.ops.image import invert_colors, rgb_to_grayscale
from opkiln.ops.interleave import interleave
from opkiln.ops.matmul import linear, matmul
from opkiln.ops.max_pool2d import max_pool2d
from opkiln.ops.reduce import amax, sum
from opkiln.ops.reverse import reverse
from opkiln.ops.rms_norm import rms_norm
from opkiln.ops.softmax import softmax
from opkiln.ops.trace import trace
from opkiln.ops.transpose import transpose

if TYPE_CHECKING:
    from opkiln import nn
    from opkiln.integrations.accelerate import accelerate, acceleration_report, restore
    from opkiln.workbench.bench.api import bench
    from opkiln.workbench.user_code.loading import load

# These bring much else with them, so they are imported when they are first used.
_LATER = {
    "bench": "opkiln.workbench.bench.api",
    "load": "opkiln.workbench.user_code.loading",
    **dict.fromkeys(
        ("accelerate", "acceleration_report", "restore"), "opkiln.integrations.accelerate"
    ),
}


def __getattr__(name: str) -> Any:
    if name in ("nn", "paddle"):
        return importlib.import_module(f"opkiln.{name}")
    if name not in _LATER:
        raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATER[name]), name)


__version__ = "0.1.0"

__all__ = [
    "OpkilnError",
    "accelerate",
    "acceleration_report",
    "add",
    "amax",
    "attention",
    "bench",
    "clip",
    "copy",
    "correlate",
    "cumsum",
    "fnv1a",
    "geglu",
    "interleave",
    "invert_colors",
    "kernels",
    "leaky_relu",
    "linear",
    "load",
    "matmul",
    "max_pool2d",
    "nn",
    "relu",
    "reshape",
    "restore",
    "reverse",
    "rgb_to_grayscale",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "sum",
    "swiglu",
    "trace",
    "transpose",
]
