"""The variants of rms_norm and its gradient, on every backend."""

from functools import partial
from pathlib import Path

from opkiln.backends.rows import Rows, View
from opkiln.core.builder import PlanBuilder
from opkiln.dispatch import register
from opkiln.ops.common.rows import RowLoop, Rule
from opkiln.ops.common.rows.ladders import ladders
from opkiln.ops.rms_norm import GRAD, RMS_NORM

_FOLDER = Path(__file__).parent
_RULES = {RMS_NORM: Rule(_FOLDER, "RmsNorm"), GRAD: Rule(_FOLDER, "RmsNormGrad", sums_columns=True)}


def _loop(rule: Rule, plan: PlanBuilder) -> RowLoop:
    call = plan.call
    names = call.op.signature.tensor_names
    inputs = [View.of(call, name, is_parameter=name == "weight") for name in names]
    rows = Rows.over([View.of(call, call.op.output_names[0])], inputs)
    members = {"eps": call.scalar("eps", call.tensor("x").dtype)}
    sums = (call.slot("dweight"),) if rule.sums_columns else ()
    return RowLoop(rule, rows, members, column_sums=sums)


for _op, _rule in _RULES.items():
    register(_op, **ladders(_rule, partial(_loop, _rule), f"{_op.name}_naive"))
