"""The formulas of glu.h. The gradient recomputes the activation."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor

from opkiln.backends.triton.language import gelu_slope, normal, sigmoid, silu_slope


@triton.jit
def swiglu(first: tensor, second: tensor) -> tensor:
    return first * sigmoid(first) * second


@triton.jit
def swiglu_grad(dy: tensor, first: tensor, second: tensor) -> tl.tuple:
    return dy * (second * silu_slope(first)), dy * (first * sigmoid(first))


@triton.jit
def geglu(first: tensor, second: tensor) -> tensor:
    return first * (second * normal(second))


@triton.jit
def geglu_grad(dy: tensor, first: tensor, second: tensor) -> tl.tuple:
    return dy * (second * normal(second)), dy * (first * gelu_slope(second))
