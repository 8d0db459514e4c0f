"""Softmax and its gradient, dx = y (dy - sum(dy y)), which has two inputs where softmax has one."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, or_zero, own_block, widen


@triton.jit
def _load(inputs: tl.tuple, row: tensor, at: tensor, inside: tensor) -> tl.tuple:
    padding: constexpr = -float("inf") if len(inputs) == 1 else 0.0
    return [widen(tl.load(x.data + locate(row, x) + at * x.step, inside, padding)) for x in inputs]


@triton.jit
def _result(values: tl.tuple, top: tensor, total: tensor) -> tensor:
    if len(values) == 1:
        return tl.exp(values[0] - top) * (1 / total)
    else:
        return values[1] * (values[0] - total)


@triton.jit
def block(
    y: tl.tuple,
    inputs: tl.tuple,
    count: tensor,
    length: tensor,
    ROWS: constexpr,
    BLOCK: constexpr,
    INDEX: constexpr,
) -> None:
    """As in rows/block.cuh, whole rows sit in registers and are read once."""
    row, at = own_block(ROWS, INDEX)[:, None], tl.arange(0, BLOCK)[None, :].to(INDEX)
    inside = (row < count) & (at < length)
    values = _load(inputs, row, at, inside)
    if len(inputs) == 1:
        powers = tl.exp(values[0] - tl.max(values[0], 1, keep_dims=True))  # a NaN spoils the sum
        result = powers * (1 / tl.sum(powers, 1, keep_dims=True))
    else:
        result = _result(values, 0, tl.sum(values[0] * values[1], 1, keep_dims=True))
    tl.store(y.data + locate(row, y) + at * y.step, result, inside)


@triton.jit
def _merged(top: tensor, total: tensor, tops: tensor, totals: tensor) -> tl.tuple:
    """When the maximum rises, the sum so far shrinks to match."""
    higher = tl.maximum(top, tl.max(tops, 1, keep_dims=True))
    more = tl.sum(totals * tl.exp(tops - or_zero(higher)), 1, keep_dims=True)
    return higher, total * tl.exp(top - or_zero(higher)) + more


@triton.jit
def online(
    y: tl.tuple,
    inputs: tl.tuple,
    summaries: tensor,
    count: tensor,
    length: tensor,
    part: tensor,
    SUMMARIZES: constexpr,
    FINISHES: constexpr,
    WIDE: constexpr,
    PARTS: constexpr,
    ROWS: constexpr,
    BLOCK: constexpr,
    INDEX: constexpr,
) -> None:
    """This is online.cu in one launch, and rows/split.cuh in two launches over parts of rows."""
    row, own = own_block(ROWS, INDEX)[:, None], tl.program_id(1).to(INDEX)
    begin, end = own * part, tl.minimum((own + 1) * part, length)
    top, total = tl.full((ROWS, 1), -float("inf"), WIDE), tl.zeros((ROWS, 1), WIDE)
    if SUMMARIZES:
        for first in range(begin, end, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            values = _load(inputs, row, at, (row < count) & (at < length))
            if len(inputs) == 1:
                top, total = _merged(top, total, values[0], 1.0)
            else:
                total += tl.sum(values[0] * values[1], 1, keep_dims=True)
    else:
        parts = tl.arange(0, PARTS)[None, :]
        pairs, exists = (
            summaries + 2 * (row * PARTS + parts),
            (row < count) & (parts * part < length),
        )
        if len(inputs) == 1:
            tops = tl.load(pairs, exists, -float("inf"))
            top, total = _merged(top, total, tops, tl.load(pairs + 1, exists, 0))
        else:
            total = tl.sum(tl.load(pairs + 1, exists, 0), 1, keep_dims=True)
    if FINISHES:
        for first in range(begin, end, BLOCK):
            at = first + tl.arange(0, BLOCK)[None, :]
            inside = (row < count) & (at < length)
            result = _result(_load(inputs, row, at, inside), top, total)
            tl.store(y.data + locate(row, y) + at * y.step, result, inside)
    else:
        tl.store(summaries + 2 * (row * PARTS + own), top, row < count)
        tl.store(summaries + 2 * (row * PARTS + own) + 1, total, row < count)
