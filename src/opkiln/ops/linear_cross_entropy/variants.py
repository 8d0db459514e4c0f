"""The variants of linear_cross_entropy and its gradient, and the size of a chunk."""

from functools import partial
from pathlib import Path
from typing import Any

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.rows import Rows, View
from opkiln.backends.triton.steps import TritonSteps
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.common.rows import RowLoop, Rule, cpu, cuda, triton
from opkiln.ops.linear_cross_entropy import GRAD, LINEAR_CROSS_ENTROPY, SCALED, WITH_GRADIENTS
from opkiln.ops.linear_cross_entropy.chunks import Chunks, is_wanted

_SCALED = Rule(Path(__file__).parent, "Scaled", summarizes=False)
_SPACE = {"rows": (256, 512, 1024, 2048, 4096, 8192), "columns": (256, 512, 1024, 2048, 4096)}
_COLUMNS = 1024
_FEWEST_LOGITS = 2**24  # in a chunk, for its launches to be worth their cost


def _rows_of_a_chunk(call: Call) -> int:
    """Each further chunk costs a pass over the weight's gradient, so chunks are few and large.

    The rows are at least halved, unless that would save less than the room for a term of the sum.
    """
    weight, half = call.tensor("weight"), ceil_div(call.tensor("target").numel, 2)
    classes, k = weight.shape
    most = (8192 if is_wanted(call, "dweight") else 4096) // min(weight.dtype.itemsize, 4)
    fewest = max(256, ceil_div(_FEWEST_LOGITS, max(classes, 1)))
    return power_of_two_from(max(fewest, min(most, max(half, 2 * min(k, _COLUMNS)))))


def _ladder(builder: Any, add: Any) -> list[Variant]:
    def chunked(plan: PlanBuilder) -> None:
        rows = plan.choice("rows", _rows_of_a_chunk(plan.call))
        Chunks(plan, add).build(rows, plan.choice("columns", _COLUMNS))

    def naive(plan: PlanBuilder) -> None:
        Chunks(plan, add).build(max(1, plan.call.tensor("target").numel), _COLUMNS)

    planner = builder.planner
    return [Variant("chunked", planner(chunked), space=_SPACE), Variant("naive", planner(naive))]


def _scaled(plan: PlanBuilder) -> RowLoop:
    view = partial(View.of, plan.call)
    return RowLoop(_SCALED, Rows.over([view("out")], [view("gradient")], [view("grad")]))


register(
    LINEAR_CROSS_ENTROPY,
    WITH_GRADIENTS,
    GRAD,
    cuda=_ladder(PlanBuilder, cuda.add),
    cpu=_ladder(PlanBuilder, cpu.add),
    triton=_ladder(TritonSteps, triton.add),
)
register(
    SCALED,
    cuda=cuda.variants(_SCALED, _scaled),
    cpu=cpu.variants(_scaled),
    triton=triton.variants(_scaled),
)
