"""The variants of layer_norm and its gradient, on every backend."""

from functools import partial
from pathlib import Path

from opkiln.backends.rows import Rows, View
from opkiln.core.builder import PlanBuilder
from opkiln.dispatch import register
from opkiln.ops.common.rows import RowLoop, Rule
from opkiln.ops.common.rows.ladders import ladders
from opkiln.ops.layer_norm import AFFINE_GRAD, GRAD, LAYER_NORM, WITH_STATS

_FOLDER = Path(__file__).parent
_FORWARD = Rule(_FOLDER, "LayerNorm")


def _forward(plan: PlanBuilder) -> RowLoop:
    call, view = plan.call, partial(View.of, plan.call)
    weight, bias = view("weight", 1, is_parameter=True), view("bias", 0, is_parameter=True)
    rows = Rows.over([view("out")], [view("x"), weight, bias], row_outputs=[view("stats")])
    return RowLoop(_FORWARD, rows, {"eps": call.scalar("eps", call.tensor("x").dtype)})


def _backward(rule: Rule, plan: PlanBuilder) -> RowLoop:
    view = partial(View.of, plan.call)
    inputs = [view("x"), view("weight", 1, is_parameter=True), view("grad")]
    sums = tuple(map(plan.call.slot, plan.call.op.output_names[1:]))
    return RowLoop(rule, Rows.over([view("dx")], inputs, [view("stats")]), column_sums=sums)


register(LAYER_NORM, WITH_STATS, **ladders(_FORWARD, _forward, "layer_norm_naive"))
for _op, _rule in {
    GRAD: Rule(_FOLDER, "LayerNormGrad"),
    AFFINE_GRAD: Rule(_FOLDER, "LayerNormAffineGrad", sums_columns=True),
}.items():
    _naive = "layer_norm_affine_grad_naive" if _rule.sums_columns else "layer_norm_grad_naive"
    register(_op, **ladders(_rule, partial(_backward, _rule), _naive))
