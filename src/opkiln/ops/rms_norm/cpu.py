"""The CPU variants of rms_norm and its gradient, best first."""

from functools import partial

import torch

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.plan import Argument, Launch
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.rms_norm import GRAD, RMS_NORM, rows_of

_source = sources_beside(__file__)
_MOST_PARTS, _LEAST_ROWS_OF_A_PART = 64, 32


def _build(name: str, plan: PlanBuilder) -> None:
    call, rows = plan.call, rows_of(plan.call)
    kind, argument = rows.for_header(INDEX64)

    def add(*more: Argument) -> None:
        source = _source(f"{name}.cpp", f"{call.op.name}_{name}", kind)
        plan.add(Launch(source, (argument, call.scalar("eps", call.tensor("x").dtype), *more)))

    if not call.op.is_gradient:
        add()
    elif not rows.space.count:
        plan.zero(call.slot("dweight"))
    elif name == "naive":
        add(call.pointer("dweight"), plan.reserve(rows.length, torch.float64))
    else:
        parts = min(_MOST_PARTS, ceil_div(rows.space.count, _LEAST_ROWS_OF_A_PART))
        partials = plan.reserve(parts * rows.length, torch.float64)
        add(call.pointer("dweight"), partials, INDEX64(parts))


_VARIANTS = [Variant(n, PlanBuilder.planner(partial(_build, n))) for n in ("simd", "naive")]
register(RMS_NORM, GRAD, cpu=_VARIANTS)
