"""Addition. Each side is first rounded to the result's dtype, as PyTorch promotes it."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import widen


@triton.jit
def add(a: tensor, b: tensor, DTYPE: constexpr) -> tensor:
    return widen(a.to(DTYPE)) + widen(b.to(DTYPE))


@triton.jit
def add_number(a: tensor, b: tensor, DTYPE: constexpr) -> tensor:
    wide = widen(a.to(DTYPE))
    return wide + b.to(wide.dtype)


@triton.jit
def either(a: tensor, b: tensor, DTYPE: constexpr) -> tensor:
    return (a != 0) | (b != 0)


@triton.jit
def add_parts(
    part: tensor, a: tensor, b: tensor, DTYPE: constexpr, A: constexpr, B: constexpr
) -> tensor:
    """Part 1 is the imaginary one. A and B count each side's parts."""
    return tl.where(part < A, a.to(DTYPE), 0.0) + tl.where(part < B, b.to(DTYPE), 0.0)


@triton.jit
def add_number_parts(
    part: tensor, a: tensor, real: tensor, imaginary: tensor, DTYPE: constexpr, A: constexpr
) -> tensor:
    return tl.where(part < A, a.to(DTYPE), 0.0) + tl.where(part == 0, real, imaginary)
