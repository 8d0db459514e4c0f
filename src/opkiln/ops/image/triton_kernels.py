"""Formulas over pixels. Where the output has channels, each element is told its own."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor

from opkiln.backends.triton.language import exact


@triton.jit
def invert_colors(channel: tensor, value: tensor) -> tensor:
    return tl.where(channel < 3, 255 - value, value)


@triton.jit
def grayscale(red: tensor, green: tensor, blue: tensor) -> tensor:
    return exact(0.299, red) * red + exact(0.587, red) * green + exact(0.114, red) * blue


@triton.jit
def grayscale_grad(channel: tensor, dy: tensor) -> tensor:
    rest = tl.where(channel == 1, exact(0.587, dy), exact(0.114, dy))
    return dy * tl.where(channel == 0, exact(0.299, dy), rest)
