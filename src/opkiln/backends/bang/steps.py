"""Write BANG C launches down as the steps of a plan. This builds the structs in tiling.h."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opkiln.backends.indexing import Axis, ceil_div
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.plan import (
    Argument,
    Buffer,
    Launch,
    Source,
    Struct,
    constant,
    struct,
)
from opkiln.core.registry import Variant
from opkiln.core.sources import joined

INCLUDE = Path(__file__).with_name("include")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The NRAM of an mtp_592 in floats, less the 128 KiB that are left to cncc.
NRAM_FLOATS = 393216 // 4
# What every kernel can be tuned in. A tile counts floats, and a union clusters (0 is Block).
SPACE = {
    "tile": (1024, 2048, 4096, 8192, 12288, 16384, 32768),
    "tasks": (1, 12, 32, 48, 96),
    "union": (0, 1, 2, 4, 8),
}
_RANK = 18
LONGEST_STEP = 2**31  # in bytes, of a strided copy


def library_text(source: Source) -> str:
    text = joined((*source.files, INCLUDE / "entry.h"), (INCLUDE,))
    return f"{text}using namespace ok;\nOK_ENTRY(ok::{source.entry})\n"


class _Misfit(Exception):
    """Tuned parameters that the device cannot run. The message is what the kernel needs."""


class View(NamedTuple):
    """Where a tensor starts, and what its elements are. Its strides are those of some axes."""

    slot: int
    dtype: torch.dtype
    start: int = 0
    channels: int = 1
    bits: bool = False  # it is moved, and not computed on

    @property
    def element(self) -> Argument:
        return constant("i", self.channels * self.dtype.itemsize, self.narrow)

    @property
    def narrow(self) -> int:
        """A `Narrow`: 0, unless the elements are widened to be computed on."""
        return FLOATS.index(self.dtype) if self.dtype in FLOATS and not self.bits else 0

    @property
    def floats(self) -> int:
        """The room that an element takes in a tile."""
        return ceil_div(self.channels * self.dtype.itemsize * (2 if self.narrow else 1), 4)


@dataclass(frozen=True)
class Tiles:
    """Axis 0 runs across a tile and axis 1 down it."""

    axes: Sequence[Axis]
    views: Sequence[View]
    columns: int
    rows: int

    @staticmethod
    def of(axes: Sequence[Axis], views: Sequence[View], columns: int, rows: int) -> "Tiles":
        """Cut the axes into equal tiles of at most this size, so that the last is not a sliver."""

        def evened(axis: Axis, most: int) -> int:
            steps = zip(axis.strides, views, strict=True)
            if any(abs(step) * view.dtype.itemsize >= LONGEST_STEP for step, view in steps):
                return 1
            return ceil_div(axis.size, ceil_div(axis.size, max(most, 1))) if axis.size else 1

        return Tiles(axes, views, evened(axes[0], columns), evened(axes[1], rows))

    @property
    def batches(self) -> int:
        return math.prod(axis.size for axis in self.axes[2:])

    @property
    def across(self) -> int:
        return max(1, ceil_div(self.axes[0].size, self.columns))

    @property
    def down(self) -> int:
        return max(1, ceil_div(self.axes[1].size, self.rows))

    @property
    def count(self) -> int:
        return self.across * self.down * self.batches

    @property
    def encoded(self) -> Struct:
        """A `Tensors`."""
        padding = [0] * (_RANK - len(self.axes))
        tiling = struct(
            constant("q", *(axis.size for axis in self.axes), *padding, self.batches),
            constant("i", len(self.axes), self.columns, self.rows),
        )
        tensors = []
        for at, view in enumerate(self.views):
            offsets = (view.start, *(axis.strides[at] for axis in self.axes), *padding)
            in_bytes = constant("q", *(each * view.dtype.itemsize for each in offsets))
            tensors.append(struct(Buffer(view.slot), in_bytes, view.element))
        return struct(tiling, *tensors)


class BangSteps(PlanBuilder):
    """Builds the plan of a BANG C variant."""

    @property
    def cores(self) -> int:
        return self.call.target.processors

    @property
    def widest_union(self) -> int:
        """Return the most clusters that one task can span: a power of two, and at most 8."""
        return min(8, 1 << (self.cores // 4).bit_length() >> 1)

    def view(self, slot: int) -> View:
        return View(slot, self.slots[slot].dtype)

    def scratch(self, count: int, dtype: torch.dtype = torch.float32) -> View:
        return self.view(self.reserve(count, dtype).slot)

    def tile(self, buffers: float) -> int:
        """Return how many floats each buffer holds when NRAM is shared among `buffers` of them."""
        tile = self.choice("tile", int(NRAM_FLOATS / buffers) // 64 * 64)
        if tile * buffers > NRAM_FLOATS:
            raise _Misfit(f"buffers that fit NRAM, not {int(buffers)} of {4 * tile} bytes")
        return tile

    def launch(self, source: Source, argument: Struct, jobs: int, union: int | None = None) -> None:
        """`jobs` is how many tasks would have work. With `union`, the kernel needs that type."""
        union = self.choice("union", 0) if union is None else union
        if union > self.widest_union:
            raise _Misfit(f"a device with {union} clusters for Union{union}, not {self.cores // 4}")
        together = max(1, 4 * union)
        rounds = max(1, min(ceil_div(jobs, together), self.cores // together))
        tasks = self.choice("tasks", rounds * together)
        if tasks % together:
            raise _Misfit(f"tasks that fit Union{union}: a multiple of {together}, not {tasks}")
        self.add(Launch(source, (argument,), (tasks, 1, 1), cluster=together))


def variant(
    name: str,
    plan: Callable[[BangSteps], None],
    needs: Callable[[Call], str | None] = lambda call: None,
    also: Sequence[torch.dtype] = (),
    **rest: Any,
) -> Variant:
    """Make a variant for `FLOATS`, tunable in `SPACE`. Other tensors may be `also`."""
    work = BangSteps.planner(plan)

    def lack(call: Call) -> str | None:
        dtypes = {info.dtype for info in call.tensors if info is not None}
        if rest["dtypes"] and dtypes - {*FLOATS, *also}:
            return "every tensor in float32, float16 or bfloat16"
        try:
            if (reason := needs(call)) is None and call.tuned:
                work(call)
        except _Misfit as misfit:
            return str(misfit)
        return reason

    rest = {"dtypes": FLOATS, "space": SPACE, **rest}
    return Variant(name, work, lack, **rest)
