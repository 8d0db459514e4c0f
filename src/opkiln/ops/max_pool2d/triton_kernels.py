"""The twins of pool.h: a lane takes one output, or backward gathers for one cell."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import own_block, widen


@triton.jit
def _coordinates(
    at: tensor, channels: tensor, rows: tensor, columns: tensor, LAST: constexpr
) -> tl.tuple:
    """Image, channel, row and column, counted with the channels or the columns fastest."""
    if LAST:
        pixel = at // channels
        return pixel // columns // rows, at % channels, pixel // columns % rows, pixel % columns
    else:
        plane = at // columns // rows
        return plane // channels, plane % channels, at // columns % rows, at % columns


@triton.jit
def _at(x: tl.tuple, n: tensor, c: tensor, h: tensor, w: tensor) -> tensor:
    return x.data + n * x.image + c * x.channel + h * x.row + w * x.column


@triton.jit
def pool(p: tl.tuple, count: tensor, BLOCK: constexpr, INDEX: constexpr) -> None:
    at = own_block(BLOCK, INDEX)
    n, c, oh, ow = _coordinates(at, p.channels, p.down.pooled, p.across.pooled, p.LAST)
    best = widen(tl.full((BLOCK,), -float("inf"), p.cells.data.dtype.element_ty))
    winner = tl.full((BLOCK,), -1, INDEX)
    for tap in tl.range(p.down.SIZE * p.across.SIZE, loop_unroll_factor=p.UNROLL):
        h = oh * p.down.STRIDE - p.down.PADDING + tap // p.across.SIZE * p.down.DILATION
        w = ow * p.across.STRIDE - p.across.PADDING + tap % p.across.SIZE * p.across.DILATION
        inside = (at < count) & (h >= 0) & (h < p.down.cells) & (w >= 0) & (w < p.across.cells)
        value = widen(tl.load(_at(p.cells, n, c, h, w), inside, -float("inf")))
        # The first of equals wins, and so does the last NaN.
        wins = (value > best) | (value != value)
        best = tl.where(wins, value, best)
        told = tap if p.TAPS else h * p.across.cells + w
        winner = tl.where(wins | (inside & (winner < 0)), told, winner).to(INDEX)
    tl.store(_at(p.pooled, n, c, oh, ow), best, at < count)
    if p.WINNERS:
        tl.store(_at(p.winners, n, c, oh, ow), winner, at < count)


@triton.jit
def _window(cell: tensor, slide: tl.tuple, back: tensor) -> tl.tuple:
    """The window `back` before the last one that starts by the cell; the cell's tap in it; and
    whether it has one.
    """
    output = (cell + slide.PADDING) // slide.STRIDE - back
    distance = cell + slide.PADDING - output * slide.STRIDE
    tap = distance // slide.DILATION
    holds = (tap * slide.DILATION == distance) & (tap < slide.SIZE)
    return output, tap, holds & (output >= 0) & (output < slide.pooled)


@triton.jit
def pool_grad(p: tl.tuple, count: tensor, BLOCK: constexpr, INDEX: constexpr) -> None:
    at = own_block(BLOCK, INDEX)
    n, c, h, w = _coordinates(at, p.channels, p.down.cells, p.across.cells, p.LAST)
    total = widen(tl.zeros((BLOCK,), p.cells.data.dtype.element_ty))
    for back in tl.range(p.down.OVERLAP * p.across.OVERLAP, loop_unroll_factor=p.UNROLL):
        oh, i, holds_row = _window(h, p.down, back // p.across.OVERLAP)
        ow, j, holds_column = _window(w, p.across, back % p.across.OVERLAP)
        holds = (at < count) & holds_row & holds_column
        told = i * p.across.SIZE + j if p.TAPS else h * p.across.cells + w
        won = holds & (tl.load(_at(p.winners, n, c, oh, ow), holds, 0).to(INDEX) == told)
        total += tl.where(won, widen(tl.load(_at(p.pooled, n, c, oh, ow), holds, 0)), 0.0)
    tl.store(_at(p.cells, n, c, h, w), total, at < count)
