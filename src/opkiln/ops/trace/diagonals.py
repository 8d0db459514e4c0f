"""Where the diagonals of a call of trace, or of its gradient, lie."""

from dataclasses import replace
from typing import NamedTuple

from opkiln.backends.indexing import Axis, Space
from opkiln.backends.pointwise import Loop, moving, operands
from opkiln.core.call import Call


class Diagonals(NamedTuple):
    sums_slot: int
    matrices_slot: int
    batch: Space  # with the strides of the sums and of the matrices
    length: int
    start: int
    step: int

    @staticmethod
    def of(call: Call) -> "Diagonals":
        slots = tuple(map(call.slot, ("grad", "out") if call.op.is_gradient else ("out", "x")))
        sums, matrices = (call.tensors[slot] for slot in slots)
        offset, *axes = map(call.option, ("offset", "axis1", "axis2"))
        down, across = (axis % matrices.rank for axis in axes)
        row, column = max(-offset, 0), max(offset, 0)
        length = max(0, min(matrices.shape[down] - row, matrices.shape[across] - column))
        start = row * matrices.strides[down] + column * matrices.strides[across] if length else 0
        step = matrices.strides[down] + matrices.strides[across] if length > 1 else 0
        others = [step for dim, step in enumerate(matrices.strides) if dim not in (down, across)]
        batch = Space.of(sums.shape, sums.strides, others, by=1)
        return Diagonals(slots[0], slots[1], batch, length, start, step)

    @property
    def along(self) -> Space:
        """The elements of one diagonal."""
        return Space((Axis(self.length, (self.step,)),))

    def spreading(self, call: Call) -> Loop:
        """Return the gradient's loop, which copies each sum to all of its diagonal."""
        matrices, sums = operands(call, bits=True)
        sizes, strides = zip(*self.batch.axes, strict=True)
        in_sums, in_matrices = zip(*strides, strict=True)
        to = replace(matrices, strides=(*in_matrices, self.step), start=self.start)
        return moving((*sizes, self.length), to, replace(sums, strides=(*in_sums, 0)))
