"""The output is walked in its own order, so that its stores are whole vectors."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def interleave(side: tensor, a: tensor, b: tensor) -> tensor:
    return tl.where(side == 0, a, b)
