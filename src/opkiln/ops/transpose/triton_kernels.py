"""A tile is loaded along x and stored along y. Triton turns it round in shared memory itself."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate


@triton.jit
def transpose(
    y: tl.tuple, x: tl.tuple, rows: tensor, columns: tensor, TILE: constexpr, INDEX: constexpr
) -> None:
    tile, down, across = tl.program_id(0).to(INDEX), tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    matrix = tile // across // down
    row = (tile // across % down * TILE + tl.arange(0, TILE))[:, None]
    column = (tile % across * TILE + tl.arange(0, TILE))[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.load(x.data + locate(matrix, x) + row * x.row + column * x.column, inside)
    tl.store(y.data + locate(matrix, y) + row * y.row + column * y.column, values, inside)
