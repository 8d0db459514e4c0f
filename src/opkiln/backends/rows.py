"""See a call as rows along one dimension, as softmax, the norms and cumsum do.

This builds the struct in rows.h, and works out how CUDA blocks and Triton programs share rows.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.backends.indexing import Index, Space, ceil_div, common_power_of_two, power_of_two_from
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Struct, instance, struct
from opkiln.core.tensors import ALIGNMENT, Shape, TensorInfo, broadcast_strides

_LINE_BYTES = 128
TRITON_SPACE = {"block": (1024, 2048, 4096, 8192, 16384), "warps": (2, 4, 8, 16, 32)}


@dataclass(frozen=True)
class Roles:
    """Names the tensors that do not have the full shape. All others are streamed, row by row."""

    parameters: tuple[str, ...] = ()  # inputs with a value for each column, such as a weight
    per_row: tuple[str, ...] = ()  # inputs or outputs with a value for each row
    column_sums: tuple[str, ...] = ()  # outputs that sum over all rows, as a weight's gradient


class ColumnTiling(NamedTuple):
    """How CUDA blocks share rows that lie side by side in memory."""

    width: int  # rows in a vector
    space: Space  # of vectors
    across: int  # threads; the rest of a block goes along the rows
    vectors_each: int  # that a thread takes at a time
    blocks: int
    parts: int  # blocks that share each row

    @property
    def partial_results(self) -> int:
        return self.blocks * self.parts * self.across * self.width


class TritonTiling(NamedTuple):
    """How Triton's programs share rows: each takes one part of some rows, a block at a time."""

    rows: int
    block: int
    programs: int  # for each part
    part: int
    parts: int

    @property
    def padded_parts(self) -> int:
        return power_of_two_from(self.parts)


class RowTensor(NamedTuple):
    slot: int
    info: TensorInfo  # broadcast to the full shape
    group: str  # "outputs", "inputs" or "per_row"
    is_parameter: bool


@dataclass(frozen=True)
class Rows:
    members: tuple[RowTensor, ...]  # the outputs, the inputs, then those with a value for each row
    space: Space  # with one position for each row
    length: int
    steps: tuple[int, ...]  # along a row

    @staticmethod
    def of(call: Call, dim: int | None = None, roles: Roles = Roles()) -> "Rows":
        """The first input has the full shape. `dim` defaults to the call's option of that name."""
        shape = call.inputs[0].shape or (1,)
        along = (call.option("dim") if dim is None else dim) % len(shape)

        def member(name: str, group: str) -> RowTensor:
            info = call.tensor(name)
            if name in roles.parameters:
                info = _with_ones(info, info.rank, len(shape) - 1 - along)
            elif name in roles.per_row:
                info = _with_ones(info, along, len(shape) - info.rank)
            if info.shape != shape:
                info = replace(info, shape=shape, strides=broadcast_strides(info, shape))
            return RowTensor(call.slot(name), info, group, name in roles.parameters)

        apart = roles.per_row + roles.column_sums
        members = (
            *(member(name, "outputs") for name in call.op.output_names if name not in apart),
            *(member(n, "inputs") for n in call.op.signature.tensor_names if n not in apart),
            *(member(name, "per_row") for name in roles.per_row),
        )
        outer = (*shape[:along], 1, *shape[along + 1 :])
        space = Space.of(outer, *(each.info.strides for each in members))
        steps = tuple(each.info.strides[along] if shape[along] > 1 else 1 for each in members)
        return Rows(members, space, shape[along], steps)

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return tuple(each.info for each in self.members)

    @property
    def slots(self) -> tuple[int, ...]:
        return tuple(each.slot for each in self.members)

    @property
    def streamed(self) -> list[int]:
        """The places of the tensors that have the full shape, and so decide the vectors."""
        members = enumerate(self.members)
        return [at for at, each in members if each.group != "per_row" and not each.is_parameter]

    @property
    def itemsize(self) -> int:
        """The largest element size among the streamed tensors."""
        return max(self.members[at].info.dtype.itemsize for at in self.streamed)

    @property
    def lie_side_by_side(self) -> bool:
        """Whether neighbouring rows are closer in memory than a row's own elements are."""
        return self.space.count > 1 and self.space.inner.strides[0] < self.steps[0]

    @property
    def _misalignments(self) -> Shape:
        return tuple(info.misalignment // info.dtype.itemsize for info in self.tensors)

    def vectors_along(self, may_be_ragged: bool = True) -> tuple[int, bool]:
        """Return the width of a vector along a row, and whether rows start or end inside one."""
        streamed = self.streamed
        if any(self.steps[at] != 1 for at in streamed):
            return 1, False
        widest = ALIGNMENT // self.itemsize
        # These say where rows start: the first row's misalignment, and the steps to the others.
        every = [self._misalignments, *(a.strides for a in self.space.axes if a.size > 1)]
        starts = [[each[at] for at in streamed] for each in every]
        aligned = common_power_of_two(widest, self.length, *(s for each in starts for s in each))
        alike = common_power_of_two(widest, *(s - each[0] for each in starts for s in each))
        width = alike if may_be_ragged and self.length >= 2 * alike * alike else aligned
        return width, width > aligned

    def column_tiling(self, threads: int, most_vectors: int, wanted_blocks: int) -> ColumnTiling:
        inner, *outer = self.space.axes
        width = common_power_of_two(
            ALIGNMENT // self.itemsize if set(inner.strides) == {1} else 1,
            *(inner.size, *self.steps, *self._misalignments),
            *(stride for axis in outer for stride in axis.strides),
        )
        space = self.space.in_steps_of(width)
        each = min(most_vectors, power_of_two_from(self.length))
        down = power_of_two_from(ceil_div(self.length, each))
        a_line = _LINE_BYTES // (width * self.itemsize)
        across = max(threads // down, min(a_line, power_of_two_from(space.count)))
        blocks = ceil_div(space.count, across)
        chunks = ceil_div(self.length, threads // across * each)
        parts = ceil_div(chunks, ceil_div(chunks, max(1, wanted_blocks // blocks)))
        return ColumnTiling(width, space, across, each, blocks, parts)

    def triton_tiling(self, call: Call, elements: int) -> TritonTiling:
        """Cut the rows into tiles of so many elements."""
        most = power_of_two_from(self.space.count)
        rows = min(most, 2 * _LINE_BYTES // self.itemsize) if self.lie_side_by_side else 1
        block = min(power_of_two_from(self.length), max(1, elements // rows))
        rows = min(most, elements // block)
        programs = ceil_div(self.space.count, rows)
        wanted = max(1, min(4 * call.target.processors // programs, elements // rows))
        part = ceil_div(self.length, block * wanted) * block
        return TritonTiling(rows, block, programs, part, ceil_div(self.length, part))

    def encode(self, index: Index, space: Space | None = None) -> tuple[str, Struct]:
        """Return the space's C++ type, and a struct of pointers, space, length and steps."""
        space_type, space_argument = (space or self.space).encode(index)
        pointers = map(Buffer, self.slots)
        return space_type, struct(*pointers, space_argument, index(self.length, *self.steps))

    def for_header(
        self, index: Index, space: Space | None = None, width: int = 1, ragged: bool = False
    ) -> tuple[str, Struct]:
        """Return the type and the value of the struct in rows.h, for vectors of this kind."""

        def tensor(at: int) -> str:
            info, access = self.members[at].info, "Streamed"
            if self.members[at].is_parameter:
                size = min(ALIGNMENT, width * info.dtype.itemsize)
                in_step = not ragged and self.steps[at] == 1 and info.misalignment % size == 0
                access = "Parameter" if width == 1 or in_step else "UnalignedParameter"
            return instance("RowTensor", at, cpp_type(info.dtype), f"RowAccess::k{access}")

        space_type, argument = self.encode(index, space)
        lists = (
            instance(
                "TensorList", *(tensor(at) for at, m in enumerate(self.members) if m.group == g)
            )
            for g in ("outputs", "inputs", "per_row")
        )
        return instance("Rows", space_type, *lists), argument


def _with_ones(info: TensorInfo, at: int, count: int) -> TensorInfo:
    """Insert `count` dimensions of size 1 before dimension `at`."""
    shape = (*info.shape[:at], *(1,) * count, *info.shape[at:])
    return replace(
        info, shape=shape, strides=(*info.strides[:at], *(0,) * count, *info.strides[at:])
    )
