"""PyTorch operators from the textbook kernel up to the hardware's limit.

Every operator takes three keywords:

- `backend`: "cuda", "triton", "bang" or "cpu". By default it follows the tensors' device. One of
  the first three with CPU tensors runs in its simulator.
- `variant`: a kernel's name, as `kernels()` lists them. By default a rule picks the fastest.
- `out`: a tensor of the result's shape and dtype to write to. It is refused when a gradient is
  needed.

The public interface is `__all__`, `opkiln.paddle` and `opkiln.authoring`; the rest is private.
"""

# ruff: noqa: F405
import importlib
from typing import TYPE_CHECKING, Any

from opkiln.core.errors import OpkilnError
from opkiln.core.late_import import once_imported

if TYPE_CHECKING:
    from opkiln import nn
    from opkiln._operators import *  # noqa: F403
    from opkiln.integrations.accelerate import accelerate, acceleration_report, restore
    from opkiln.workbench.bench.api import bench
    from opkiln.workbench.user_code.loading import load

# These bring much else with them, so they are imported when they are first used.
_LATER = {
    "bench": "opkiln.workbench.bench.api",
    "load_ipython_extension": "opkiln.workbench.run.notebook",
    "load": "opkiln.workbench.user_code.loading",
    **dict.fromkeys(
        ("accelerate", "acceleration_report", "restore"), "opkiln.integrations.accelerate"
    ),
}


def _export_operators() -> None:
    operators = vars(importlib.import_module("opkiln._operators"))
    globals().update({name: operators[name] for name in __all__ if name in operators})


def __getattr__(name: str) -> Any:
    if name in ("nn", "paddle"):
        return importlib.import_module(f"opkiln.{name}")
    if name in _LATER:
        return getattr(importlib.import_module(_LATER[name]), name)
    if name not in __all__:
        raise AttributeError(f"module 'opkiln' has no attribute {name!r}")
    _export_operators()
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__version__ = "0.2.0"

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
    "cross_entropy",
    "cumsum",
    "fnv1a",
    "geglu",
    "gelu",
    "interleave",
    "invert_colors",
    "kernels",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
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
    "rope",
    "sigmoid",
    "silu",
    "softmax",
    "sum",
    "swiglu",
    "trace",
    "transpose",
]

# PyTorch takes seconds to import, and some commands need no tensor. So the operators wait for it.
once_imported("torch", _export_operators)
