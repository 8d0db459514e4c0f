"""The formulas of activation.h, for the pointwise kernel. Comparisons let NaN through."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor

from opkiln.backends.triton.language import exact, gelu_slope, normal, sigmoid, silu_slope


@triton.jit
def relu(x: tensor) -> tensor:
    return tl.where(x < 0, 0.0, x)


@triton.jit
def relu_grad(dy: tensor, y: tensor) -> tensor:
    return tl.where(y <= 0, 0.0, dy)


@triton.jit
def leaky_relu(x: tensor, slope: tensor) -> tensor:
    return tl.where(x > 0, x, x * slope)


@triton.jit
def leaky_relu_grad(dy: tensor, x: tensor, slope: tensor) -> tensor:
    return tl.where(x > 0, dy, dy * slope)


@triton.jit
def sigmoid_grad(dy: tensor, y: tensor) -> tensor:
    return dy * (y * (1 - y))


@triton.jit
def silu(x: tensor) -> tensor:
    return x * sigmoid(x)


@triton.jit
def silu_grad(dy: tensor, x: tensor) -> tensor:
    return dy * silu_slope(x)


@triton.jit
def clip(x: tensor, low: tensor, high: tensor) -> tensor:
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def clip_grad(dy: tensor, x: tensor, low: tensor, high: tensor) -> tensor:
    return tl.where((x >= low) & (x <= high), dy, 0.0)


@triton.jit
def gelu(x: tensor) -> tensor:
    return x * normal(x)


@triton.jit
def gelu_grad(dy: tensor, x: tensor) -> tensor:
    return dy * gelu_slope(x)


@triton.jit
def _gate(x: tensor) -> tensor:
    return sigmoid(exact(1.5957691216057308, x) * x * (1 + exact(0.044715, x) * x * x))


@triton.jit
def gelu_tanh(x: tensor) -> tensor:
    return x * _gate(x)


@triton.jit
def gelu_grad_tanh(dy: tensor, x: tensor) -> tensor:
    s = _gate(x)
    bump = exact(1.5957691216057308, x) * (x * (s * (1 - s)))
    return dy * (s + bump + exact(3 * 0.044715, x) * (bump * x * x))
