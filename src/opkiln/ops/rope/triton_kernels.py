"""The formulas of rope.h, for the pointwise kernel."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def rope(a: tensor, b: tensor, cos1: tensor, cos2: tensor, sin1: tensor, sin2: tensor) -> tl.tuple:
    return a * cos1 - b * sin1, b * cos2 + a * sin2


@triton.jit
def rope_grad(
    g1: tensor, g2: tensor, cos1: tensor, cos2: tensor, sin1: tensor, sin2: tensor
) -> tl.tuple:
    return g1 * cos1 + g2 * sin2, g2 * cos2 - g1 * sin1


@triton.jit
def rope_grad_tables(g1: tensor, g2: tensor, a: tensor, b: tensor) -> tl.tuple:
    return g1 * a, g2 * b, -(g1 * b), g2 * a
