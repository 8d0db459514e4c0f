"""Import every operator, which registers it in `torch.ops.opkiln`. The package exports these."""

# ruff: noqa: F401
from opkiln.core.registry import kernels
from opkiln.ops.activation import clip, gelu, leaky_relu, relu, sigmoid, silu
from opkiln.ops.add import add
from opkiln.ops.attention import attention
from opkiln.ops.copy import copy, reshape
from opkiln.ops.correlate import correlate
from opkiln.ops.cross_entropy import cross_entropy
from opkiln.ops.cumsum import cumsum
from opkiln.ops.fnv1a import fnv1a
from opkiln.ops.glu import geglu, swiglu
from opkiln.ops.image import invert_colors, rgb_to_grayscale
from opkiln.ops.interleave import interleave
from opkiln.ops.layer_norm import layer_norm
from opkiln.ops.linear_cross_entropy import linear_cross_entropy
from opkiln.ops.matmul import linear, matmul
from opkiln.ops.max_pool2d import max_pool2d
from opkiln.ops.reduce import amax, sum
from opkiln.ops.reverse import reverse
from opkiln.ops.rms_norm import rms_norm
from opkiln.ops.rope import rope
from opkiln.ops.softmax import softmax
from opkiln.ops.trace import trace
from opkiln.ops.transpose import transpose
