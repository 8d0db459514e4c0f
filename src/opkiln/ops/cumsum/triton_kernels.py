"""A program scans its rows a tile at a time, and carries the last sum along.

Triton's programs cannot wait for each other as single_pass.cu's blocks do. So rows that are too few
to fill the device are cut into parts, whose totals a first launch adds up. That reads them twice.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, own_block


@triton.jit
def cumsum(
    y: tl.tuple,
    x: tl.tuple,
    totals: tensor,
    count: tensor,
    length: tensor,
    part: tensor,
    BACKWARDS: constexpr,
    ONLY_TOTALS: constexpr,
    WIDE: constexpr,
    PARTS: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
    INDEX: constexpr,
) -> None:
    row, own = own_block(ROWS, INDEX)[:, None], tl.program_id(1).to(INDEX)
    source, target = x.data + locate(row, x), y.data + locate(row, y)
    carry = tl.zeros((ROWS, 1), WIDE)
    if PARTS > 1 and not ONLY_TOTALS:
        earlier = tl.arange(0, PARTS)[None, :]
        sums = tl.load(totals + row * PARTS + earlier, (row < count) & (earlier < own), 0)
        carry = tl.sum(sums, 1, keep_dims=True)
    for first in range(own * part, tl.minimum((own + 1) * part, length), BLOCK):
        # Addresses rise within a tile either way, or Triton would not see that they are adjacent.
        at = (length - BLOCK - first if BACKWARDS else first) + tl.arange(0, BLOCK)[None, :]
        inside = (row < count) & (at >= 0 if BACKWARDS else at < length)
        values = tl.load(source + at * x.step, inside, 0).to(WIDE)
        if not ONLY_TOTALS:
            tl.store(target + at * y.step, carry + tl.cumsum(values, 1, BACKWARDS), inside)
        carry += tl.sum(values, 1, keep_dims=True)
    if ONLY_TOTALS:
        tl.store(totals + row * PARTS + own, carry, row < count)
