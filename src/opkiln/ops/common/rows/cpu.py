"""Plan the CPU's row loops, in backends/cpu/include/rows/."""

from functools import partial

import torch

from opkiln.backends.cpu.runtime import INCLUDE_DIRS
from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.builder import PlanBuilder
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import NULL, Buffer, Launch, Source, instance, struct
from opkiln.core.registry import Variant
from opkiln.ops.common.rows import Describe, RowLoop, add_each

_MOST_PARTS, _LEAST_ROWS_OF_A_PART = 64, 64


def variants(describe: Describe) -> list[Variant]:
    def build(worker: str, plan: PlanBuilder) -> None:
        add_each(plan, describe(plan), partial(_launch, worker))

    workers = {"simd": "Vectorized", "naive": "Naive"}
    return [Variant(name, PlanBuilder.planner(partial(build, w))) for name, w in workers.items()]


def add(plan: PlanBuilder, loop: RowLoop) -> None:
    add_each(plan, loop, partial(_launch, "Vectorized"))


def _launch(worker: str, plan: PlanBuilder, loop: RowLoop) -> None:
    rows, sums = loop.rows, loop.column_sums
    parts = 1 if worker == "Naive" else rows.space.count
    if sums:
        parts = min(_MOST_PARTS, ceil_div(parts, _LEAST_ROWS_OF_A_PART))
    count = parts * len(sums) * rows.length
    partials = [plan.reserve(count, d) if sums else NULL for d in (torch.float64, loop.wide)]
    kind, argument = rows.for_header(INDEX64)
    totals = (cpp_type(plan.slots[slot].dtype) for slot in sums)
    files = INCLUDE_DIRS[0] / "rows" / f"{worker.lower()}.h", loop.rule.folder / "rules.h"
    source = Source(
        files, instance("for_each_row", worker, loop.cpp, kind, cpp_type(loop.wide), *totals)
    )
    members = struct(*loop.members.values())
    plan.add(Launch(source, (argument, members, INDEX64(parts), *partials, *map(Buffer, sums))))
