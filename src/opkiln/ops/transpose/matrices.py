"""See a strided copy as a batch of matrices to transpose. This builds matrices.h's struct."""

import math
from dataclasses import dataclass

from opkiln.backends.indexing import Axis, Index, Space, ceil_div
from opkiln.backends.pointwise import Loop, Operand
from opkiln.core.plan import Buffer, Struct, struct


@dataclass(frozen=True)
class Matrices:
    y: Operand
    x: Operand
    rows: Axis  # y's fastest dimension; strides are (y's, x's)
    columns: Axis  # x's fastest among the others
    batch: Space

    @staticmethod
    def of(loop: Loop) -> "Matrices":
        space = loop.space
        others = range(1, len(space.axes))
        at = min(others, key=lambda dim: space.axes[dim].strides[1] or math.inf, default=0)
        columns = space.axes[at] if at else Axis(1, (0, 0))
        y, x = loop.operands
        return Matrices(y, x, space.inner, columns, space.without(0, at))

    def num_tiles(self, height: int, width: int) -> int:
        tiles = ceil_div(self.rows.size, height) * ceil_div(self.columns.size, width)
        return self.batch.count * tiles

    def encode(self, index: Index, height: int, width: int) -> tuple[str, Struct]:
        """Return the batch's C++ type and the argument, for tiles of this size."""
        batch_type, batch = self.batch.encode(index)
        rows, columns = self.rows, self.columns
        return batch_type, struct(
            Buffer(self.y.slot),
            Buffer(self.x.slot),
            batch,
            index(rows.size, columns.size),
            index(rows.strides[0], columns.strides[0], rows.strides[1], columns.strides[1]),
            index.divisor(ceil_div(rows.size, height)),
            index.divisor(ceil_div(columns.size, width)),
        )


def is_worth_tiling(loop: Loop) -> bool:
    """Tell whether x and y run along different dimensions, in matrices of many cache lines."""
    matrices = Matrices.of(loop)
    rows, columns = matrices.rows, matrices.columns
    return 0 < columns.strides[1] < rows.strides[1] and rows.size * columns.size >= 1024
