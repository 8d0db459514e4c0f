"""Plan the kernels in backends/cuda/include/rows/column_sums.cuh."""

import math
from dataclasses import replace
from typing import NamedTuple

from opkiln.backends.cuda.limits import largest_cluster
from opkiln.backends.indexing import Index, ceil_div
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Target
from opkiln.core.plan import Buffer, constant, struct
from opkiln.ops.common.rows import RowLoop
from opkiln.ops.common.rows.cuda_launches import COUNTS, SMALLEST_BLOCK, THREADS, Tuned, Vectors
from opkiln.ops.reduce import cuda as reduce
from opkiln.ops.reduce.reduction import sum_of_parts

SPACE = {"vectors_each": (1, 2, 3, 4), "resident": (512, 768, 1024), "holds_next": (0, 1)}
_LARGEST_BLOCK = 512
# The registers that each thread may have, by the number of threads on an SM.
_REGISTERS = {1024: 64, 768: 80, 512: 128, 384: 168}
_OTHER_REGISTERS = 24  # for addresses, counters and the summary
_RAGGED_REGISTERS = 16  # for the elements at a row's ends


class _Shape(NamedTuple):
    """A way to lay rows over the threads of an SM."""

    lanes: int
    each: int
    holds_next: bool
    blocks_on_sm: int

    @property
    def threads(self) -> int:
        return min(max(self.lanes, SMALLEST_BLOCK), _LARGEST_BLOCK)

    @property
    def cluster(self) -> int:
        return ceil_div(self.lanes, self.threads)

    @property
    def rows_in_flight(self) -> float:
        """The rows that an SM is loading at once. One that waits in registers counts for less."""
        return self.blocks_on_sm * self.threads / self.lanes * (1.75 if self.holds_next else 1)


def _shape(v: Vectors, lanes: int, holds_next: bool, most_threads: int) -> _Shape | None:
    """Return the shape with so many threads for a row, or None if it would spill."""
    if v.in_row > lanes * COUNTS[-1]:
        return None
    each, words, rows = v.each(lanes), v.loop.wide.itemsize // 4, v.loop.rows
    sums = len(v.loop.column_sums) * v.width * words
    of_row = sum(rows.members[at].values for at in rows.group("row_inputs"))
    registers = each * (v.streamed * (1 + holds_next) + v.parameters + sums)
    registers += words * (_OTHER_REGISTERS + 2 * of_row + _RAGGED_REGISTERS * v.ragged)
    registers += v.loop.more_registers
    fitting = (n for n, most in _REGISTERS.items() if n <= most_threads and registers <= most)
    shape = _Shape(lanes, each, holds_next, 0)
    blocks = next(fitting, 0) // shape.threads
    return shape._replace(blocks_on_sm=blocks) if blocks else None


def _best_shape(in_cluster: bool, v: Vectors, target: Target, tuned: Tuned) -> _Shape | None:
    """Pick the most rows in flight, then the smallest cluster, and then the most warps.

    Where the next row is only prefetched, the fewest warps are faster instead.
    """
    counts = (tuned["vectors_each"],) if "vectors_each" in tuned else COUNTS[:6]
    most = _LARGEST_BLOCK * (largest_cluster(target) if in_cluster else 1)
    widths = [v.lanes(each, most) for each in counts]
    widths = [lanes for lanes in widths if (lanes > _LARGEST_BLOCK) == in_cluster]
    ways = (bool(tuned["holds_next"]),) if "holds_next" in tuned else (True, False)
    shapes = (_shape(v, n, way, tuned.get("resident", 1024)) for n in widths for way in ways)

    def merit(shape: _Shape) -> tuple[float, ...]:
        return shape.rows_in_flight, -shape.cluster, 0 if shape.holds_next else -shape.lanes

    return max(filter(None, shapes), key=merit, default=None)


def needs(in_cluster: bool, v: Vectors, target: Target, tuned: Tuned) -> str | None:
    room = "need a cluster's registers and fit them" if in_cluster else "fit a block's registers"
    return (
        None if _best_shape(in_cluster, v, target, tuned) else f"rows that {room}, with their sums"
    )


def held(in_cluster: bool, plan: PlanBuilder, v: Vectors, tuned: Tuned) -> None:
    shape = _best_shape(in_cluster, v, plan.call.target, tuned)
    assert shape is not None
    cluster, together = shape.cluster, ceil_div(shape.threads, shape.lanes)
    resident = shape.blocks_on_sm * plan.call.target.processors
    # A cluster must lie within one group of about 16 SMs, so larger ones leave some SMs idle.
    resident = max(1, (resident if cluster <= 2 else resident * 7 // 8) // cluster)
    teams = min(ceil_div(v.rows, together), _in_step(v, resident))
    parts = min(v.rows, teams * together) if v.ragged else teams
    partials = reserve_partials(plan, v.loop, parts)
    parameters = shape.threads, shape.blocks_on_sm, shape.lanes, v.width, shape.each, v.ragged
    kernel, grid = ("rows_summing", (*parameters, shape.holds_next)), (teams * cluster, 1)
    plan.add(v.launch("column_sums", *kernel, grid, struct(*partials), cluster=cluster))
    add_up(plan, v.loop, partials, parts)


def split(plan: PlanBuilder, v: Vectors, tuned: Tuned) -> None:
    each = 2
    summaries, parts = v.summarize_in_parts(plan, each)
    pieces = ceil_div(v.in_row, THREADS * each)
    wanted = ceil_div(1024 * plan.call.target.processors, THREADS * pieces)
    groups = min(v.rows, ceil_div(wanted, v.width) * v.width if v.ragged else wanted)
    partials = reserve_partials(plan, v.loop, groups)
    more = (summaries, constant("I", parts), struct(*partials))
    kernel = "rows_summing_split", (THREADS, v.width, each, v.ragged)
    plan.add(v.launch("column_sums", *kernel, (pieces, groups), *more, early=True))
    add_up(plan, v.loop, partials, groups)


def _in_step(v: Vectors, resident: int) -> int:
    """Return how many blocks or clusters to launch, when so many can run at once.

    Ragged rows need a multiple of the vector's width: a few less, or else some whole waves.
    """
    if not v.ragged:
        return resident
    is_plenty = resident >= 8 * v.width
    return resident // v.width * v.width if is_plenty else math.lcm(resident, v.width)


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
