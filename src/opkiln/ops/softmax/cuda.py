"""The CUDA variants of softmax and its gradient, best first: when each applies, and its launch."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from opkiln.backends.indexing import Index
from opkiln.backends.rows import Rows
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import NULL, Argument, Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.common import cuda_rows
from opkiln.ops.common.cuda_rows import SUMMARY_BYTES, THREADS, RowRule
from opkiln.ops.softmax import SOFTMAX, SOFTMAX_GRAD

_source = sources_beside(__file__)
_FOLDER = Path(__file__).parent


def _block_per_row(name: str, kernel: str) -> Variant:
    def plan(call: Call) -> Work:
        rows = Rows.of(call)
        kind, argument = rows.for_header(Index.covering(rows.tensors))
        source = _source(f"{name}.cu", kernel, THREADS, kind)
        return Work((Launch(source, (argument,), (rows.space.count, 1, 1), (THREADS, 1, 1)),))

    return Variant(name, plan)


def _columns(rule: RowRule, plan: PlanBuilder) -> None:
    call, rows = plan.call, Rows.of(plan.call)
    tiling = rows.column_tiling(THREADS, 8 // len(call.inputs), 4 * call.target.processors)
    encoded = rows.for_header(Index.covering(rows.tensors), tiling.space)

    def add(phase: str, summaries: Argument) -> None:
        parameters = (f"Phase::k{phase}", THREADS, tiling.across, tiling.width, tiling.vectors_each)
        file, kernel = _FOLDER / "columns.cu", "softmax_columns"
        step = cuda_rows.launch(rule, call, file, kernel, parameters, encoded, summaries)
        plan.add(replace(step, grid=(tiling.blocks, tiling.parts, 1), block=(THREADS, 1, 1)))

    if tiling.parts == 1:
        return add("Whole", NULL)
    summaries = plan.reserve(tiling.partial_results * SUMMARY_BYTES)
    add("Summarize", summaries)
    add("Finish", summaries)


def _tuned(name: str) -> list[Variant]:
    rule = RowRule(_FOLDER / "rules.cuh", name)
    columns = PlanBuilder.planner(partial(_columns, rule))
    return [
        Variant("columns", columns, suits=lambda call: Rows.of(call).lie_side_by_side),
        *cuda_rows.variants(rule),
    ]


_TEXTBOOK = _block_per_row("online", "softmax_online"), _block_per_row("naive", "softmax_naive")
register(SOFTMAX, cuda=[*_tuned("Softmax"), *_TEXTBOOK])
register(SOFTMAX_GRAD, cuda=[*_tuned("SoftmaxGrad"), _block_per_row("naive", "softmax_grad_naive")])
