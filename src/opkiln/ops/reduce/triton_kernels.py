"""One kernel for rows and columns alike: Triton lays a tile's threads along whichever way memory
runs. Each lane keeps its own running result, and the lanes meet only at the end.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import largest, locate, own_block


@triton.jit
def reduce(
    y: tl.tuple,
    x: tl.tuple,
    peaks: tl.tuple,
    terms: tl.tuple,
    count: tensor,
    length: tensor,
    part: tensor,
    COMBINER: constexpr,
    WIDE: constexpr,
    START: constexpr,
    RESULTS: constexpr,
    TERMS: constexpr,
    INDEX: constexpr,
) -> None:
    """Program (i, j) reduces the jth `part` of the terms of the ith RESULTS results."""
    result, first = own_block(RESULTS, INDEX), tl.program_id(1).to(INDEX) * part
    starts, exists = x.data + x.start + locate(result, x), result < count
    running = tl.full((RESULTS, TERMS), START, WIDE)
    for step in range(first, tl.minimum(first + part, length), TERMS):
        term = step + tl.arange(0, TERMS)
        inside = exists[:, None] & (term < length)[None, :]
        values = tl.load(starts[:, None] + locate(term, terms)[None, :], inside).to(WIDE)
        if COMBINER == "Ties":
            peak = tl.load(peaks.data + locate(result, peaks), exists)
            values = (values == peak.to(WIDE)[:, None]).to(WIDE)
        if COMBINER == "Max":
            running = tl.where(inside & ((values > running) | (values != values)), values, running)
        else:
            running = tl.where(inside, running + values, running)
    total = largest(running, 1) if COMBINER == "Max" else tl.sum(running, 1)
    tl.store(y.data + tl.program_id(1) * y.part + locate(result, y), total, exists)


@triton.jit
def amax_grad(x: tensor, peak: tensor, dy: tensor, ties: tensor) -> tensor:
    return (x == peak) * (dy / ties)
