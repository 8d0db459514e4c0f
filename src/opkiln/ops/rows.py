"""See a call as rows along its one dimension, as softmax, rms_norm and cumsum do."""

from dataclasses import dataclass
from typing import NamedTuple

from opkiln.backends.indexing import Index, Space, ceil_div, common_power_of_two, power_of_two_from
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Struct, instance, struct
from opkiln.core.registry import Call
from opkiln.core.tensors import ALIGNMENT, TensorInfo
from opkiln.ops.arguments import at_least_1d

_LINE_BYTES = 128
TRITON_SPACE = {"block": (1024, 2048, 4096, 8192, 16384), "warps": (2, 4, 8, 16, 32)}


class CutAcross(NamedTuple):
    """How CUDA blocks share rows that lie side by side."""

    width: int  # rows in a vector
    space: Space  # of vectors
    across: int  # threads; the rest of a block goes along the rows
    held: int  # vectors that a thread takes at a time
    blocks: int
    parts: int  # blocks that share each row

    @property
    def partial_results(self) -> int:
        return self.blocks * self.parts * self.across * self.width


class TritonCut(NamedTuple):
    """How Triton's programs share rows: each takes one part of some rows, a block at a time."""

    rows: int
    block: int
    programs: int  # for each part
    part: int
    parts: int

    @property
    def room(self) -> int:
        return power_of_two_from(self.parts)


@dataclass(frozen=True)
class Rows:
    tensors: tuple[TensorInfo, ...]  # the output, then the inputs
    space: Space
    length: int
    steps: tuple[int, ...]

    @staticmethod
    def of(call: Call) -> "Rows":
        tensors = tuple(map(at_least_1d, call.outputs + call.inputs))
        shape, (dim,) = list(tensors[0].shape), call.options
        length, shape[dim] = shape[dim], 1
        space = Space.of(shape, *(info.strides for info in tensors))
        steps = tuple(info.strides[dim] if length > 1 else 1 for info in tensors)
        return Rows(tensors, space, length, steps)

    @property
    def itemsize(self) -> int:
        """The output's, which no input's exceeds."""
        return self.tensors[0].dtype.itemsize

    @property
    def lie_side_by_side(self) -> bool:
        """Whether neighbouring rows are closer in memory than a row's own elements are."""
        return self.space.count > 1 and self.space.inner.strides[0] < self.steps[0]

    @property
    def _misalignments(self) -> tuple[int, ...]:
        return tuple(info.misalignment // info.dtype.itemsize for info in self.tensors)

    def vectors_along(self, may_be_ragged: bool = True) -> tuple[int, bool]:
        """The width of a vector along a row, and whether rows start or end inside one."""
        if set(self.steps) != {1}:
            return 1, False
        widest = ALIGNMENT // self.itemsize
        # Where rows start: the first one, and the steps to the others.
        starts = [self._misalignments, *(a.strides for a in self.space.axes if a.size > 1)]
        aligned = common_power_of_two(widest, self.length, *(s for each in starts for s in each))
        alike = common_power_of_two(widest, *(s - each[0] for each in starts for s in each))
        width = alike if may_be_ragged and self.length >= 2 * alike * alike else aligned
        return width, width > aligned

    def cut_across(self, threads: int, most_held: int, wanted_blocks: int) -> CutAcross:
        inner, *outer = self.space.axes
        width = common_power_of_two(
            ALIGNMENT // self.itemsize if set(inner.strides) == {1} else 1,
            *(inner.size, *self.steps, *self._misalignments),
            *(stride for axis in outer for stride in axis.strides),
        )
        space = self.space.in_steps_of(width)
        held = min(most_held, power_of_two_from(self.length))
        down = power_of_two_from(ceil_div(self.length, held))
        a_line = _LINE_BYTES // (width * self.itemsize)
        across = max(threads // down, min(a_line, power_of_two_from(space.count)))
        blocks = ceil_div(space.count, across)
        chunks = ceil_div(self.length, threads // across * held)
        parts = ceil_div(chunks, ceil_div(chunks, max(1, wanted_blocks // blocks)))
        return CutAcross(width, space, across, held, blocks, parts)

    def cut_for_triton(self, call: Call, elements: int) -> TritonCut:
        """Into tiles of so many elements."""
        most = power_of_two_from(self.space.count)
        rows = min(most, 2 * _LINE_BYTES // self.itemsize) if self.lie_side_by_side else 1
        block = min(power_of_two_from(self.length), max(1, elements // rows))
        rows = min(most, elements // block)
        programs = ceil_div(self.space.count, rows)
        wanted = max(1, min(4 * call.target.processors // programs, elements // rows))
        part = ceil_div(self.length, block * wanted) * block
        return TritonCut(rows, block, programs, part, ceil_div(self.length, part))

    def encode(self, index: Index, space: Space | None = None) -> tuple[str, Struct]:
        """The space's C++ type, and a struct of pointers, space, length and steps."""
        space_type, space_argument = (space or self.space).encode(index)
        num_inputs = len(self.tensors) - 1
        slots = map(Buffer, [num_inputs, *range(num_inputs)])
        return space_type, struct(*slots, space_argument, index(self.length, *self.steps))

    def for_header(self, index: Index, space: Space | None = None) -> tuple[str, Struct]:
        """The type and the value of the struct in rows.h."""
        space_type, argument = self.encode(index, space)
        dtype = cpp_type(self.tensors[0].dtype)
        return instance("Rows", dtype, len(self.tensors), space_type), argument
