"""See a call as rows along one dimension, as softmax, the norms and cumsum do.

This builds the struct in rows.h, and works out how CUDA blocks and Triton programs share rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from opkiln.backends.indexing import Index, Space, ceil_div, common_power_of_two, power_of_two_from
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import NULL, Buffer, Struct, instance, struct
from opkiln.core.tensors import (
    ALIGNMENT,
    CACHE_LINE,
    Shape,
    TensorInfo,
    broadcast_strides,
    dense,
    last_two_swapped,
    unsqueezed,
)

GROUPS = ("outputs", "inputs", "row_inputs", "row_outputs")
ABSENT = -1  # the slot of a tensor that a call does not have
TRITON_SPACE = {"block": (1024, 2048, 4096, 8192, 16384), "warps": (2, 4, 8, 16, 32)}


class View(NamedTuple):
    """A tensor of a plan, or a part of one, which starts `start` elements into its slot.

    An absent input reads as `default` everywhere, and what is stored to an absent output is lost.
    """

    slot: int
    info: TensorInfo
    start: int = 0
    default: int = 0
    is_parameter: bool = False  # It has a value for each column, which all rows share.

    @staticmethod
    def of(call: Call, name: str, default: int = 0, is_parameter: bool = False) -> "View":
        if call.has(name):
            return View(call.slot(name), call.tensor(name), 0, default, is_parameter)
        return View.absent(call.inputs[0].dtype, default)._replace(is_parameter=is_parameter)

    @staticmethod
    def absent(dtype: torch.dtype, default: int = 0) -> "View":
        return View(ABSENT, dense((), dtype), default=default)

    @staticmethod
    def scratch(plan: PlanBuilder, shape: Shape, dtype: torch.dtype) -> "View":
        info = dense(shape, dtype)
        return View(plan.reserve(info.numel, dtype).slot, info)

    def narrow(self, first: int, count: int, dim: int = 0) -> "View":
        """Keep `count` indices of a dimension, from `first` on."""
        shape = list(self.info.shape)
        shape[dim] = count
        start = self.start + first * self.info.strides[dim]
        return self._replace(info=replace(self.info, shape=tuple(shape)), start=start)

    def transposed(self) -> "View":
        shape, strides = map(last_two_swapped, (self.info.shape, self.info.strides))
        return self._replace(info=replace(self.info, shape=shape, strides=strides))

    def merged(self, leading: int) -> "View | None":
        """Make one dimension of the first few, or return None if their strides forbid it."""
        shape, strides = self.info.shape, self.info.strides
        in_order = dense(shape[:leading], self.info.dtype).strides
        space = Space.of(shape[:leading], in_order, strides[:leading])
        if len(space.axes) > 1 and space.count:
            return None
        shape, step = (space.count, *shape[leading:]), space.inner.strides[1]
        return self._replace(
            info=replace(self.info, shape=shape, strides=(step, *strides[leading:]))
        )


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
    view: View
    info: TensorInfo  # broadcast to the full shape
    group: str  # one of GROUPS
    values: int = 1  # that a row input or a row output has for each row

    @property
    def is_absent(self) -> bool:
        return self.view.slot == ABSENT

    @property
    def is_streamed(self) -> bool:
        """Whether it has the full shape, and so takes part in deciding the vectors."""
        return self.group in GROUPS[:2] and not (self.view.is_parameter or self.is_absent)


@dataclass(frozen=True)
class Rows:
    members: tuple[RowTensor, ...]  # in the order of GROUPS
    space: Space  # with one position for each row
    length: int
    steps: tuple[int, ...]  # along a row, or between the values that a tensor has for one row

    @staticmethod
    def of(call: Call) -> "Rows":
        """Take all of a call's tensors, which have one shape, along its option `dim`."""
        outputs = [View.of(call, name) for name in call.op.output_names]
        inputs = [View.of(call, name) for name in call.op.signature.tensor_names]
        return Rows.over(outputs, inputs, dim=call.option("dim"))

    @staticmethod
    def over(
        outputs: Sequence[View],
        inputs: Sequence[View],
        row_inputs: Sequence[View] = (),
        row_outputs: Sequence[View] = (),
        dim: int = -1,
    ) -> "Rows":
        """The first input has the full shape, and the other tensors broadcast to it.

        A row input or a row output lacks `dim`, or has a few values for each row along it.
        """
        shape = inputs[0].info.shape or (1,)
        along = dim % len(shape)
        members, steps = [], []
        for group, views in zip(GROUPS, (outputs, inputs, row_inputs, row_outputs), strict=True):
            for view in views:
                info, values, step = view.info, 1, None
                if view.is_parameter:
                    info = unsqueezed(info, info.rank, len(shape) - 1 - along)
                elif group in GROUPS[2:]:
                    info = unsqueezed(info, along, len(shape) - info.rank)
                    values, step = int(info.shape[along]), info.strides[along]
                strides = broadcast_strides(info, shape)
                if step is None:
                    step = strides[along] if shape[along] > 1 else 1
                info = replace(info, shape=shape, strides=strides)
                members.append(RowTensor(view, info, group, values))
                steps.append(step)
        outer = (*shape[:along], 1, *shape[along + 1 :])
        space = Space.of(outer, *(each.info.strides for each in members))
        return Rows(tuple(members), space, shape[along], tuple(steps))

    def group(self, name: str) -> list[int]:
        """Return the places of one of the four groups that `over` takes."""
        return [at for at, each in enumerate(self.members) if each.group == name]

    @property
    def index(self) -> Index:
        """The narrowest type that holds every position and offset."""
        reaches = (dense((m.view.start + m.view.info.span,), m.info.dtype) for m in self.members)
        return Index.covering((*self.tensors, *reaches))

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return tuple(each.info for each in self.members)

    @property
    def slots(self) -> tuple[int, ...]:
        return tuple(each.view.slot for each in self.members)

    @property
    def streamed(self) -> list[int]:
        return [at for at, each in enumerate(self.members) if each.is_streamed]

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
        return tuple(
            each.info.misalignment // each.info.dtype.itemsize + each.view.start
            for each in self.members
        )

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
        a_line = CACHE_LINE // (width * self.itemsize)
        across = max(threads // down, min(a_line, power_of_two_from(space.count)))
        blocks = ceil_div(space.count, across)
        chunks = ceil_div(self.length, threads // across * each)
        parts = ceil_div(chunks, ceil_div(chunks, max(1, wanted_blocks // blocks)))
        return ColumnTiling(width, space, across, each, blocks, parts)

    def triton_tiling(self, call: Call, elements: int) -> TritonTiling:
        """Cut the rows into tiles of so many elements."""
        most = power_of_two_from(self.space.count)
        rows = min(most, 2 * CACHE_LINE // self.itemsize) if self.lie_side_by_side else 1
        block = min(power_of_two_from(self.length), max(1, elements // rows))
        rows = min(most, elements // block)
        programs = ceil_div(self.space.count, rows)
        wanted = max(1, min(4 * call.target.processors // programs, elements // rows))
        part = ceil_div(self.length, block * wanted) * block
        return TritonTiling(rows, block, programs, part, ceil_div(self.length, part))

    def encode(self, index: Index, space: Space | None = None) -> tuple[str, Struct]:
        """Return the space's C++ type, and a struct of pointers, space, length and steps."""
        space_type, space_argument = (space or self.space).encode(index)
        pointers = (NULL if slot == ABSENT else Buffer(slot) for slot in self.slots)
        return space_type, struct(*pointers, space_argument, index(self.length, *self.steps))

    def for_header(
        self, index: Index, space: Space | None = None, width: int = 1, ragged: bool = False
    ) -> tuple[str, Struct]:
        """Return the type and the value of the struct in rows.h, for vectors of this kind."""

        def tensor(at: int) -> str:
            member = self.members[at]
            access = "Absent" if member.is_absent else "Own"
            if member.view.is_parameter and not member.is_absent:
                together = min(width, ALIGNMENT // member.info.dtype.itemsize)
                is_aligned = self.steps[at] == 1 and self._misalignments[at] % together == 0
                in_step = width == 1 or (is_aligned and not ragged)
                access = "Parameter" if in_step else "UnalignedParameter"
            kind = cpp_type(member.info.dtype), f"RowAccess::k{access}"
            return instance("RowTensor", at, *kind, member.values, member.view.default)

        space_type, argument = self.encode(index, space)
        starts = index(*(each.view.start for each in self.members))
        lists = (instance("TensorList", *map(tensor, self.group(name))) for name in GROUPS)
        return instance("Rows", space_type, *lists), struct(*argument.fields, starts)
