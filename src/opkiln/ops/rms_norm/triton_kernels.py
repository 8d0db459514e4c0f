"""The twins of naive.cu: two passes over some rows, of which the second finds them in the cache.

p is the problem. Its inputs are x, the weight repeated for every row, and any gradient.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, own_block, widen


@triton.jit
def _load(p: tl.tuple, row: tensor, at: tensor) -> tl.tuple:
    inside = (row < p.count) & (at < p.length)
    return [widen(tl.load(x.data + locate(row, x) + at * x.step, inside, 0.0)) for x in p.inputs]


@triton.jit
def _store(p: tl.tuple, row: tensor, at: tensor, values: tensor) -> None:
    tl.store(p.y.data + locate(row, p.y) + at * p.y.step, values, (row < p.count) & (at < p.length))


@triton.jit
def forward(p: tl.tuple, INDEX: constexpr) -> None:
    row, columns = own_block(p.ROWS, INDEX)[:, None], tl.arange(0, p.BLOCK)[None, :].to(INDEX)
    squares = tl.zeros((p.ROWS, 1), p.WIDE)
    for first in range(0, p.length, p.BLOCK):
        x, w = _load(p, row, first + columns)
        squares += tl.sum(x * x, 1, keep_dims=True)
    r = 1 / tl.sqrt(squares / p.length + p.eps)
    for first in range(0, p.length, p.BLOCK):
        x, w = _load(p, row, first + columns)
        _store(p, row, first + columns, x * r * w)


@triton.jit
def gradient(p: tl.tuple, partials: tensor, INDEX: constexpr) -> None:
    part, columns = tl.program_id(0).to(INDEX), tl.arange(0, p.BLOCK)[None, :].to(INDEX)
    for top in range(part * p.ROWS, p.count, tl.num_programs(0) * p.ROWS):
        row = top + tl.arange(0, p.ROWS)[:, None].to(INDEX)
        squares, dot = tl.zeros((p.ROWS, 1), p.WIDE), tl.zeros((p.ROWS, 1), p.WIDE)
        for first in range(0, p.length, p.BLOCK):
            x, w, g = _load(p, row, first + columns)
            squares += tl.sum(x * x, 1, keep_dims=True)
            dot += tl.sum(g * w * x, 1, keep_dims=True)
        r = tl.where(row < p.count, 1 / tl.sqrt(squares / p.length + p.eps), 0.0)
        for first in range(0, p.length, p.BLOCK):
            at = first + columns
            x, w, g = _load(p, row, at)
            _store(p, row, at, r * (g * w - x * r * (dot * r / p.length)))
            own, more = partials + part * p.length + at, tl.sum(g * (x * r), 0, keep_dims=True)
            tl.store(own, tl.load(own, at < p.length) + more, at < p.length)
        tl.debug_barrier()  # another thread may be the one to read a partial sum next


@triton.jit
def add_parts(
    sums: tensor,
    partials: tensor,
    parts: tensor,
    length: tensor,
    COLUMNS: constexpr,
    INDEX: constexpr,
) -> None:
    at, total = own_block(COLUMNS, INDEX), tl.zeros((128, COLUMNS), partials.dtype.element_ty)
    for first in range(0, parts, 128):
        part = first + tl.arange(0, 128)[:, None].to(INDEX)
        total += tl.load(partials + part * length + at, (part < parts) & (at < length), 0.0)
    tl.store(sums + at, tl.sum(total, 0), at < length)
