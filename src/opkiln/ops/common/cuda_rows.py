"""Plan the CUDA row kernels in backends/cuda/include/rows/ for an operator's rule.

A row is held by one block where it fits, by a cluster where it is longer, and is otherwise split
over two launches. A rule with column sums has the block and the split form.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.backends.cuda.limits import largest_cluster
from opkiln.backends.indexing import Index, ceil_div, power_of_two_from
from opkiln.backends.rows import Roles, Rows
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Argument, Buffer, Launch, Source, constant, instance, struct
from opkiln.core.registry import Variant
from opkiln.ops.reduce import cuda as reduce
from opkiln.ops.reduce.reduction import sum_of_parts

THREADS = 256
SUMMARY_BYTES = 32  # kMostSummaryBytes in rule.cuh
_SMALLEST_BLOCK, _LARGEST_BLOCK = 128, 1024
# A thread's fragment may take this many registers for the streamed inputs, and for all inputs.
_STREAMED_REGISTERS, _INPUT_REGISTERS = 32, 40
# Kernels are compiled for these numbers of vectors in a fragment, and others round up.
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
_FEW_VECTORS = 2**18  # With so few in all, latency sets the time, not bandwidth.
# Column sums and the next row take registers too, so those blocks and fragments are smaller.
_LARGEST_SUMMING_BLOCK, _MOST_SUMMING_VECTORS = 512, 4
_RESIDENT_THREADS = 1024  # on each SM, when blocks stay for many rows


@dataclass(frozen=True)
class RowRule:
    """`name<W>` in `file` is the rule of rows/rule.cuh. Its members are the call's scalars."""

    file: Path
    name: str
    roles: Roles = Roles()  # noqa: RUF009
    dim: int | None = None  # None: the call's option `dim`


def variants(rule: RowRule) -> list[Variant]:
    """Return the forms that serve this rule, best first."""

    def form(name: str, build: Callable[[RowRule, PlanBuilder], None], **rest: Any) -> Variant:
        return Variant(name, PlanBuilder.planner(partial(build, rule)), **rest)

    space: dict[str, tuple[int, ...]]
    if rule.roles.column_sums:
        space = {"vectors_each": (1, 2, 4), "resident": (512, 768, 1024)}
        needs = partial(_needs_room, rule, _LARGEST_SUMMING_BLOCK, False)
        return [form("block", _summing_block, needs=needs, space=space), form("split", _split)]
    space = {"vectors_each": (1, 2, 4, 8), "threads": (64, 128, 256, 512)}
    return [
        form(
            "cluster",
            _cluster,
            needs=partial(_needs_room, rule, _LARGEST_BLOCK, True),
            suits=partial(_cluster_suits, rule),
            min_arch=90,
        ),
        form("block", _block, needs=partial(_needs_room, rule, _LARGEST_BLOCK, False), space=space),
        form("split", _split),
    ]


def launch(
    rule: RowRule,
    call: Call,
    file: Path,
    kernel: str,
    parameters: tuple[object, ...],
    rows: tuple[str, Argument],
    *more: Argument,
) -> Launch:
    """Launch `kernel<parameters..., Rule, Rows>(rows, rule, more...)`. The caller sets the grid."""
    dtype = widened(call.inputs[0].dtype)
    entry = instance(kernel, *parameters, instance(rule.name, cpp_type(dtype)), rows[0])
    members = struct(*(call.scalar(name, dtype) for name in call.op.signature.scalar_names))
    return Launch(Source((file, rule.file), entry), (rows[1], members, *more))


def reserve_partials(plan: PlanBuilder, names: tuple[str, ...], parts: int) -> list[Buffer]:
    """Reserve `parts` rows of partial sums for each of the named column sums."""
    outputs = map(plan.call.tensor, names)
    return [plan.reserve(parts * total.numel, widened(total.dtype)) for total in outputs]


def add_up_columns(
    plan: PlanBuilder, names: tuple[str, ...], partials: list[Buffer], parts: int
) -> None:
    """Add the launches that turn those partial sums into the named outputs."""
    for name, scratch in zip(names, partials, strict=True):
        total, slot = plan.call.tensor(name), plan.call.slot(name)
        if parts:
            reduction = sum_of_parts(Buffer(slot), total.dtype, scratch, parts, total.numel)
            plan.add(
                reduce.tuned(replace(reduction, index=Index.covering([plan.slots[scratch.slot]])))
            )
        else:
            plan.zero(slot)


class _Vectors(NamedTuple):
    """How a call's rows divide into vectors."""

    rule: RowRule
    call: Call
    rows: Rows
    width: int
    ragged: bool  # Rows start or end inside a vector.
    in_row: int  # at most
    most_each: int  # that one thread can hold
    best_each: int  # that leave an SM room for all of its warps

    @staticmethod
    def of(rule: RowRule, call: Call) -> "_Vectors":
        rows = Rows.of(call, rule.dim, rule.roles)
        width, ragged = rows.vectors_along(may_be_ragged=not rule.roles.column_sums)
        inputs = [each for each in rows.members if each.group == "inputs"]
        registers = [ceil_div(width * each.info.dtype.itemsize, 4) for each in inputs]
        streamed = sum(
            n for n, each in zip(registers, inputs, strict=True) if not each.is_parameter
        )
        most = min(_STREAMED_REGISTERS // streamed, _COUNTS[-1])
        # float64 gains more from fewer merges than from more warps.
        best = most if rows.itemsize == 8 else most // 2
        most = min(most, _INPUT_REGISTERS // sum(registers))
        if rule.roles.column_sums:
            most, best = _MOST_SUMMING_VECTORS, 1
        most = max(count for count in _COUNTS if count <= max(most, 1))
        in_row = max(1, rows.length // width)
        return _Vectors(rule, call, rows, width, ragged, in_row, most, max(1, min(best, most)))

    def each(self, threads: int) -> int:
        """Return the vectors in a fragment when so many threads share a row."""
        return next(count for count in _COUNTS if count * threads >= self.in_row)

    def launch(
        self,
        kernel: str,
        parameters: tuple[object, ...],
        grid: tuple[int, int],
        threads: int,
        *more: Argument,
    ) -> Launch:
        file = INCLUDE_DIRS[0] / "rows" / f"{kernel.partition('_')[0]}.cuh"
        index = Index.covering(self.rows.tensors)
        rows = self.rows.for_header(index, width=self.width, ragged=self.ragged)
        step = launch(self.rule, self.call, file, f"rows_{kernel}", parameters, rows, *more)
        return replace(step, grid=(*grid, 1), block=(threads, 1, 1))


def _block(rule: RowRule, plan: PlanBuilder) -> None:
    v = _Vectors.of(rule, plan.call)
    wanted = min(plan.choice("vectors_each", v.best_each), v.most_each)
    lanes = min(_LARGEST_BLOCK, power_of_two_from(ceil_div(v.in_row, wanted)))
    # A row needs enough lanes to cover whole sectors together, and to take its ragged ends.
    lanes = max(lanes, min(8, power_of_two_from(v.in_row + 1) // 2), 2 * v.width * v.ragged)
    threads = max(lanes, plan.choice("threads", _SMALLEST_BLOCK))
    grid = (ceil_div(v.rows.space.count, threads // lanes), 1)
    plan.add(v.launch("block", (threads, lanes, v.width, v.each(lanes), v.ragged), grid, threads))


def _summing_block(rule: RowRule, plan: PlanBuilder) -> None:
    v, sums = _Vectors.of(rule, plan.call), rule.roles.column_sums
    wanted = plan.choice("vectors_each", v.best_each)
    lanes = min(_LARGEST_SUMMING_BLOCK, power_of_two_from(ceil_div(v.in_row, wanted)))
    threads = max(lanes, _SMALLEST_BLOCK)
    resident = plan.choice("resident", _RESIDENT_THREADS) * plan.call.target.processors
    blocks = min(ceil_div(v.rows.space.count, threads // lanes), ceil_div(resident, threads))
    parts = blocks * (threads // lanes)
    partials = reserve_partials(plan, sums, parts)
    if blocks:
        parameters = (threads, lanes, v.width, v.each(lanes))
        pointers = struct(*partials)
        plan.add(v.launch("block_with_column_sums", parameters, (blocks, 1), threads, pointers))
    add_up_columns(plan, sums, partials, parts)


def _cluster(rule: RowRule, plan: PlanBuilder) -> None:
    v = _Vectors.of(rule, plan.call)
    wanted = power_of_two_from(ceil_div(v.in_row, v.most_each))
    blocks = min(max(2, wanted // THREADS), largest_cluster(plan.call.target))
    threads = min(max(THREADS, wanted // blocks), _LARGEST_BLOCK)
    parameters = (threads, blocks, v.width, v.each(blocks * threads), v.ragged)
    step = v.launch("cluster", parameters, (v.rows.space.count * blocks, 1), threads)
    plan.add(replace(step, cluster=blocks))


def _split(rule: RowRule, plan: PlanBuilder) -> None:
    v, sms, sums = _Vectors.of(rule, plan.call), plan.call.target.processors, rule.roles.column_sums
    count = v.rows.space.count
    if not count:
        return add_up_columns(plan, sums, reserve_partials(plan, sums, 0), 0)
    each = min(2, v.most_each) if sums or count * v.in_row <= _FEW_VECTORS else v.most_each
    pieces = ceil_div(v.in_row, THREADS * each)
    parts = min(pieces, ceil_div(16 * sms, count))
    summaries = plan.reserve(count * parts * SUMMARY_BYTES)
    parameters = (THREADS, v.width, each, v.ragged)
    plan.add(v.launch("split_summarize", parameters, (count, parts), THREADS, summaries))
    if not sums:
        finish = v.launch("split_finish", parameters, (count, parts), THREADS, summaries)
        return plan.add(replace(finish, early=True))
    groups = min(count, ceil_div(_RESIDENT_THREADS * sms, THREADS * pieces))
    partials = reserve_partials(plan, sums, groups)
    more = (summaries, constant("I", parts), struct(*partials))
    kernel = "split_finish_with_column_sums"
    plan.add(
        replace(v.launch(kernel, parameters[:3], (pieces, groups), THREADS, *more), early=True)
    )
    add_up_columns(plan, sums, partials, groups)


def _needs_room(rule: RowRule, threads: int, in_cluster: bool, call: Call) -> str | None:
    if in_cluster and largest_cluster(call.target) < 2:
        return "a device with room for a cluster"
    v = _Vectors.of(rule, call)
    most = threads * (largest_cluster(call.target) if in_cluster else 1) * v.most_each
    return None if v.in_row <= most else f"rows of at most {most * v.width} elements"


def _cluster_suits(rule: RowRule, call: Call) -> bool:
    v = _Vectors.of(rule, call)
    is_long = v.in_row > THREADS * v.most_each
    fills = v.rows.space.count * largest_cluster(call.target) >= call.target.processors
    return is_long and (fills or v.in_row <= 4096 * v.most_each)
