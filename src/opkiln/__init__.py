"""PyTorch operators from the textbook kernel up to the hardware's limit.

Every operator takes three keywords:

- `backend`: "cuda" or "cpu". By default it follows the tensors' device. "cuda" with CPU tensors
  runs in the simulator.
- `variant`: a kernel's name, as `kernels()` lists them. By default a rule picks the fastest.
- `out`: a tensor of the result's shape and dtype to write to. It is refused when a gradient is
  needed.

The names in `__all__` are the public interface; the subpackages are private.
"""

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
from opkiln.ops.softmax import softmax
from opkiln.ops.trace import trace
from opkiln.ops.transpose import transpose

__version__ = "0.1.0"

__all__ = [
    "OpkilnError",
    "add",
    "amax",
    "attention",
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
    "matmul",
    "max_pool2d",
    "relu",
    "reshape",
    "reverse",
    "rgb_to_grayscale",
    "sigmoid",
    "silu",
    "softmax",
    "sum",
    "swiglu",
    "trace",
    "transpose",
]
