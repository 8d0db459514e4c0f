"""The variants of cross_entropy and its gradient, on every backend."""

from dataclasses import replace
from functools import partial

from opkiln.backends.rows import View
from opkiln.core.builder import PlanBuilder
from opkiln.dispatch import register
from opkiln.ops.common.rows import RowLoop
from opkiln.ops.common.rows.ladders import ladders
from opkiln.ops.cross_entropy import CROSS_ENTROPY, GRAD, WITH_STATS, loops
from opkiln.ops.cross_entropy.loops import Labels


def _forward(plan: PlanBuilder) -> RowLoop:
    call, view = plan.call, partial(View.of, plan.call)
    logits, labels, out = view("logits"), Labels.of(call), view("out")
    if call.target.backend == "cpu":
        loops.check_targets(plan, labels, logits.info.shape[-1])
    if (reduction := call.option("reduction")) == "none":
        return loops.losses(logits, labels, out, View.absent(out.info.dtype), view("stats"))
    loss, counted = (View.scratch(plan, labels.target.info.shape, out.info.dtype) for _ in range(2))
    total = loops.total(loss, counted, out, view("count"), reduction)
    return replace(loops.losses(logits, labels, loss, counted, view("stats")), then=total)


def _backward(plan: PlanBuilder) -> RowLoop:
    view = partial(View.of, plan.call)
    of_rows = view("grad"), view("count", default=1), view("stats")
    return loops.gradient(view("out"), view("logits"), Labels.of(plan.call), *of_rows)


register(CROSS_ENTROPY, WITH_STATS, **ladders(loops.LOSSES, _forward, "cross_entropy_naive"))
register(GRAD, **ladders(loops.GRADIENT, _backward, "cross_entropy_grad_naive"))
