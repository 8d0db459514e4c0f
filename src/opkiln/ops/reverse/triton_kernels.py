"""Reversing in place: one step holds both ends of a pair."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def swap(front: tensor, back: tensor) -> tl.tuple:
    tl.debug_barrier()  # the two ends may lie in different threads' registers
    return back, front
