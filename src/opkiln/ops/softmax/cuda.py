"""The CUDA variants of softmax and its gradient, best first: when each applies, and its launch."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from opkiln.backends.rows import Rows
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.plan import NULL, Argument, Launch, Source, Work, instance
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.common.rows import RowLoop, Rule, cuda
from opkiln.ops.common.rows.cuda_launches import SUMMARY_BYTES, THREADS, launch
from opkiln.ops.softmax import SOFTMAX, SOFTMAX_GRAD

_FOLDER = Path(__file__).parent


def _loop(rule: Rule, plan: PlanBuilder) -> RowLoop:
    return RowLoop(rule, Rows.of(plan.call))


def _online(call: Call) -> Work:
    rows = Rows.of(call)
    kind, argument = rows.for_header(rows.index)
    source = Source((_FOLDER / "online.cu",), instance("softmax_online", THREADS, kind))
    return Work((Launch(source, (argument,), (rows.space.count, 1, 1), (THREADS, 1, 1)),))


def _columns(rule: Rule, plan: PlanBuilder) -> None:
    call, loop = plan.call, _loop(rule, plan)
    tiling = loop.rows.column_tiling(THREADS, 8 // len(call.inputs), 4 * call.target.processors)
    encoded = loop.rows.for_header(loop.rows.index, tiling.space)

    def add(phase: str, summaries: Argument) -> None:
        parameters = (f"Phase::k{phase}", THREADS, tiling.across, tiling.width, tiling.vectors_each)
        step = launch(
            loop, _FOLDER / "columns.cu", "softmax_columns", parameters, encoded, summaries
        )
        plan.add(replace(step, grid=(tiling.blocks, tiling.parts, 1), block=(THREADS, 1, 1)))

    if tiling.parts == 1:
        return add("Whole", NULL)
    summaries = plan.reserve(tiling.partial_results * SUMMARY_BYTES)
    add("Summarize", summaries)
    add("Finish", summaries)


def _ladder(name: str, naive: str, *textbook: Variant) -> list[Variant]:
    rule = Rule(_FOLDER, name)
    columns = PlanBuilder.planner(partial(_columns, rule))
    return [
        Variant("columns", columns, suits=lambda call: Rows.of(call).lie_side_by_side),
        *cuda.variants(rule, partial(_loop, rule)),
        *textbook,
        cuda.naive(naive, partial(_loop, rule)),
    ]


register(SOFTMAX, cuda=_ladder("Softmax", "softmax_naive", Variant("online", _online)))
register(SOFTMAX_GRAD, cuda=_ladder("SoftmaxGrad", "softmax_grad_naive"))
