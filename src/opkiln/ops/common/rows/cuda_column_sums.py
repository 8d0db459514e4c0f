"""Plan the kernels in backends/cuda/include/rows/column_sums.cuh."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from opkiln.backends.indexing import Index, ceil_div
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Target
from opkiln.core.plan import Buffer, constant, struct
from opkiln.ops.common.rows import RowLoop
from opkiln.ops.common.rows.cuda_launches import COUNTS, SMALLEST_BLOCK, THREADS, Vectors
from opkiln.ops.reduce import cuda as reduce
from opkiln.ops.reduce.reduction import sum_of_parts

SPACE = {"vectors_each": (1, 2, 3, 4), "resident": (512, 768, 1024), "holds_next": (0, 1)}
_LARGEST_BLOCK = 512
# The registers that each thread may have, by the number of threads on an SM.
_REGISTERS = {1024: 64, 768: 80, 512: 128, 384: 168}
_OTHER_REGISTERS = 24  # for addresses, counters and the summary
_ENOUGH_BYTES = 30 << 10  # on their way to each SM, to keep memory busy


class _Shape(NamedTuple):
    """A way to lay rows over the threads of an SM."""

    lanes: int
    each: int
    holds_next: bool
    blocks_on_sm: int

    @property
    def threads(self) -> int:
        return max(self.lanes, SMALLEST_BLOCK)

    @property
    def rows_on_sm(self) -> int:
        return self.blocks_on_sm * self.threads // self.lanes


def _shape(v: Vectors, wanted: int, holds_next: bool, most_threads: int) -> _Shape | None:
    """Return the shape with about `wanted` vectors in a thread, or None if it would spill."""
    lanes, rows = v.lanes(wanted, _LARGEST_BLOCK), v.loop.rows
    if v.in_row > lanes * COUNTS[-1]:
        return None
    each, words = v.each(lanes), v.loop.wide.itemsize // 4
    sums = len(v.loop.column_sums) * v.width * words
    of_row = sum(rows.members[at].values for at in rows.group("row_inputs"))
    registers = each * (v.streamed * (1 + holds_next) + v.parameters + sums)
    registers += words * (_OTHER_REGISTERS + 2 * of_row)
    fitting = (n for n, most in _REGISTERS.items() if n <= most_threads and registers <= most)
    blocks = next(fitting, 0) // max(lanes, SMALLEST_BLOCK)
    return _Shape(lanes, each, holds_next, blocks) if blocks else None


def _best_shape(v: Vectors, tuned: Mapping[str, int]) -> _Shape | None:
    """Prefer to hold the next row, and then as many warps as keep enough bytes on their way."""
    counts = (tuned["vectors_each"],) if "vectors_each" in tuned else COUNTS[:6]
    for holds_next in (True, False)[tuned.get("holds_next") == 0 :]:
        shapes = [_shape(v, each, holds_next, tuned.get("resident", 1024)) for each in counts]
        if possible := [shape for shape in shapes if shape]:
            row_bytes = 4 * v.in_row * v.streamed
            enough = (shape for shape in possible if shape.rows_on_sm * row_bytes >= _ENOUGH_BYTES)
            return next(enough, max(possible, key=lambda shape: shape.rows_on_sm))
    return None


def block_needs(v: Vectors, target: Target, tuned: Mapping[str, int]) -> str | None:
    return None if _best_shape(v, tuned) else "rows that fit a block's registers, with their sums"


def block(plan: PlanBuilder, v: Vectors, tuned: Mapping[str, int]) -> None:
    shape = _best_shape(v, tuned)
    assert shape is not None
    resident = shape.blocks_on_sm * plan.call.target.processors
    blocks = min(ceil_div(v.rows, shape.threads // shape.lanes), resident)
    partials = reserve_partials(plan, v.loop, blocks)
    parameters = shape.threads, shape.blocks_on_sm, shape.lanes, v.width, shape.each
    kernel = "rows_summing_block", (*parameters, shape.holds_next)
    plan.add(v.launch("column_sums", *kernel, (blocks, 1), struct(*partials)))
    add_up(plan, v.loop, partials, blocks)


def split(plan: PlanBuilder, v: Vectors, tuned: Mapping[str, int]) -> None:
    each = 2
    summaries, parts = v.summarize_in_parts(plan, each)
    pieces = ceil_div(v.in_row, THREADS * each)
    groups = min(v.rows, ceil_div(1024 * plan.call.target.processors, THREADS * pieces))
    partials = reserve_partials(plan, v.loop, groups)
    more = (summaries, constant("I", parts), struct(*partials))
    kernel = "rows_summing_split", (THREADS, v.width, each)
    plan.add(v.launch("column_sums", *kernel, (pieces, groups), *more, early=True))
    add_up(plan, v.loop, partials, groups)


def reserve_partials(plan: PlanBuilder, loop: RowLoop, parts: int) -> list[Buffer]:
    """Reserve `parts` rows of partial sums for each column sum."""
    return [plan.reserve(parts * loop.rows.length, loop.wide) for _ in loop.column_sums]


def add_up(plan: PlanBuilder, loop: RowLoop, partials: list[Buffer], parts: int) -> None:
    """Add the launches that turn those partial sums into the outputs."""
    for slot, scratch in zip(loop.column_sums, partials, strict=True):
        total = plan.slots[slot]
        reduction = sum_of_parts(Buffer(slot), total.dtype, scratch, parts, total.numel)
        index = Index.covering([plan.slots[scratch.slot]])
        plan.add(reduce.of_parts(replace(reduction, index=index)))
