"""Plan the CUDA row kernels in backends/cuda/include/rows/.

A row is held by one block where it fits, by a cluster where it is longer, and is otherwise split
over two launches. A rule that only summarizes or only maps need not hold a whole row.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from opkiln.backends.cuda.limits import largest_cluster
from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call, Target
from opkiln.core.plan import Launch, Source, constant, instance
from opkiln.core.registry import Variant
from opkiln.ops.common.rows import Describe, RowLoop, Rule, add_each
from opkiln.ops.common.rows import cuda_column_sums as column_sums
from opkiln.ops.common.rows.cuda_launches import (
    LARGEST_BLOCK,
    SMALLEST_BLOCK,
    THREADS,
    Tuned,
    Vectors,
)

_SPACE = {"vectors_each": (1, 2, 4, 8), "threads": (64, 128, 256, 512)}
_NAIVE_BLOCKS_ON_SM = 4  # where they stay for many rows


@dataclass(frozen=True)
class _Form:
    """A Variant's parts, as functions of a loop and not of a call."""

    name: str
    build: Callable[[PlanBuilder, Vectors, Tuned], None]
    needs: Callable[[Vectors, Target, Tuned], str | None] | None = None
    suits: Callable[[Vectors, Target], bool] = lambda v, target: True
    min_arch: int = 0
    space: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


def variants(rule: Rule, describe: Describe) -> list[Variant]:
    """Return the forms that serve this rule, best first."""

    def variant(form: _Form) -> Variant:
        def build(plan: PlanBuilder) -> None:
            def first(plan: PlanBuilder, loop: RowLoop) -> None:
                form.build(plan, Vectors.of(loop), plan.call.tuned)

            add_each(plan, describe(plan), first, _in_best_form)

        def vectors(call: Call) -> Vectors:
            return Vectors.of(describe(PlanBuilder(call)))

        return Variant(
            form.name,
            PlanBuilder.planner(build),
            needs=(needs := form.needs) and (lambda c: needs(vectors(c), c.target, c.tuned)),
            suits=lambda call: form.suits(vectors(call), call.target),
            min_arch=form.min_arch,
            space=form.space,
        )

    return list(map(variant, _forms(rule)))


def add(plan: PlanBuilder, loop: RowLoop) -> None:
    add_each(plan, loop, _in_best_form)


def naive(kernel: str, describe: Describe) -> Variant:
    """Make the variant for `kernel<kThreads, Rows>(rows, members..., partials...)` in naive.cu.

    It has a block for each row. With column sums, each block takes many rows instead.
    """

    def launch(plan: PlanBuilder, loop: RowLoop) -> None:
        blocks = loop.rows.space.count
        if loop.column_sums:
            blocks = min(blocks, _NAIVE_BLOCKS_ON_SM * plan.call.target.processors)
        partials = column_sums.reserve_partials(plan, loop, blocks)
        kind, rows = loop.rows.for_header(loop.rows.index)
        source = Source((loop.rule.folder / "naive.cu",), instance(kernel, THREADS, kind))
        arguments = (rows, *loop.members.values(), *partials)
        plan.add(Launch(source, arguments, (blocks, 1, 1), (THREADS, 1, 1)))
        column_sums.add_up(plan, loop, partials, blocks)

    def build(plan: PlanBuilder) -> None:
        add_each(plan, describe(plan), launch, _in_best_form)

    return Variant("naive", PlanBuilder.planner(build))


def _forms(rule: Rule) -> list[_Form]:
    if rule.sums_columns:
        block, cluster = (
            _Form(
                "cluster" if in_cluster else "block",
                partial(column_sums.held, in_cluster),
                partial(column_sums.needs, in_cluster),
                min_arch=90 * in_cluster,
                space=column_sums.SPACE,
            )
            for in_cluster in (False, True)
        )
        return [block, cluster, _Form("split", column_sums.split)]
    if not rule.summarizes:
        return [_Form("vectorized", _vectorized, space=_SPACE)]
    block = _Form("block", _block, partial(_needs_room, False), space=_SPACE)
    if rule.maps:
        cluster = _Form("cluster", _cluster, partial(_needs_room, True), _cluster_suits, 90, _SPACE)
        return [cluster, block, _Form("split", _split)]
    streamed = _Form("streamed", _streamed, suits=_streamed_suits, space=_SPACE)
    return [streamed, block, _Form("split", _split)]


def _in_best_form(plan: PlanBuilder, loop: RowLoop) -> None:
    v, target = Vectors.of(loop), plan.call.target
    for form in _forms(loop.rule):
        is_able = target.arch >= form.min_arch and not (form.needs and form.needs(v, target, {}))
        if is_able and form.suits(v, target):
            return form.build(plan, v, {})


def _block(plan: PlanBuilder, v: Vectors, tuned: Tuned) -> None:
    wanted = tuned.get("vectors_each", v.best_each)
    lanes = v.lanes(min(wanted, v.most_held), LARGEST_BLOCK)
    threads = max(lanes, tuned.get("threads", SMALLEST_BLOCK))
    parameters = (threads, lanes, v.width, v.each(lanes), v.ragged, v.is_late)
    plan.add(v.launch("block", "rows_block", parameters, (ceil_div(v.rows, threads // lanes), 1)))


def _cluster(plan: PlanBuilder, v: Vectors, tuned: Tuned) -> None:
    each = min(tuned.get("vectors_each", v.most_held), v.most_held)
    fewest = tuned.get("threads", THREADS)
    wanted = power_of_two_from(ceil_div(v.in_row, each))
    blocks = min(max(2, wanted // fewest), largest_cluster(plan.call.target))
    threads = min(max(fewest, wanted // blocks), LARGEST_BLOCK)
    parameters = (threads, blocks, v.width, v.each(blocks * threads), v.ragged, v.is_late)
    plan.add(v.launch("cluster", "rows_cluster", parameters, (v.rows * blocks, 1), cluster=blocks))


def _split(plan: PlanBuilder, v: Vectors, tuned: Tuned) -> None:
    each = min(2, v.most_each) if v.are_few else v.most_each
    summaries, parts = v.summarize_in_parts(plan, each)
    parameters, grid = (
        (THREADS, v.width, each, v.ragged),
        (v.rows, parts if v.loop.rule.maps else 1),
    )
    more = summaries, constant("I", parts)
    plan.add(v.launch("split", "rows_split_finish", parameters, grid, *more, early=True))


def _streamed(plan: PlanBuilder, v: Vectors, tuned: Tuned) -> None:
    each = min(tuned.get("vectors_each", v.best_each), v.most_each)
    is_plenty = v.rows >= 4 * plan.call.target.processors
    parameters = (
        tuned.get("threads", THREADS if is_plenty else 2 * THREADS),
        v.width,
        each,
        v.ragged,
    )
    plan.add(v.launch("streamed", "rows_streamed", parameters, (v.rows, 1)))


def _vectorized(plan: PlanBuilder, v: Vectors, tuned: Tuned) -> None:
    threads = tuned.get("threads", SMALLEST_BLOCK)
    each = min(tuned.get("vectors_each", v.best_each), v.most_each)
    lanes = v.lanes(each, threads)
    each = each if v.in_row > lanes * each else v.each(lanes)
    pieces = ceil_div(v.in_row, lanes * each)
    parameters = (threads, lanes, v.width, each, v.ragged)
    grid, divisor = (ceil_div(v.rows * pieces, threads // lanes), 1), v.loop.rows.index.divisor
    plan.add(v.launch("vectorized", "rows_vectorized", parameters, grid, divisor(pieces)))


def _needs_room(in_cluster: bool, v: Vectors, target: Target, tuned: Tuned) -> str | None:
    if in_cluster and largest_cluster(target) < 2:
        return "a device with room for a cluster"
    most = LARGEST_BLOCK * (largest_cluster(target) if in_cluster else 1) * v.most_held
    return None if v.in_row <= most else f"rows of at most {most * v.width} elements"


def _cluster_suits(v: Vectors, target: Target) -> bool:
    is_long = v.in_row > THREADS * v.most_held
    fills = v.rows * largest_cluster(target) >= target.processors
    return is_long and (fills or v.in_row <= 4096 * v.most_held)


def _streamed_suits(v: Vectors, target: Target) -> bool:
    """Its rows must be too long for a small block to hold, and enough to fill the device."""
    return v.in_row > THREADS * v.most_each and v.rows >= target.processors
