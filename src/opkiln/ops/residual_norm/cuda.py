"""The variants of residual_norm and its gradient, which the row toolkit makes from rules.h."""

from functools import partial
from pathlib import Path

from opkiln.backends.rows import Rows, View
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.plan import Argument, constant, struct
from opkiln.dispatch import register
from opkiln.ops.common.dropout import drop_threshold, keep_scale
from opkiln.ops.common.rows import RowLoop, Rule, cuda
from opkiln.ops.residual_norm import AFFINE_GRAD, GRAD, RESIDUAL_NORM, WITH_SUM

_FOLDER = Path(__file__).parent
_FORWARD = Rule(_FOLDER, "ResidualNorm")
_GRADIENTS = ("dy", "dy_narrow", "ds")
# The gradient's kernel spills without these extra registers for dropout, and for float32 rows.
_DROPOUT_REGISTERS, _WIDE_REGISTERS = 8, 12


def _result(call: Call, name: str, is_wanted: object) -> View:
    return View.of(call, name) if is_wanted else View.absent(call.inputs[0].dtype)


def _members(call: Call) -> dict[str, Argument]:
    rate, eps = call.option("dropout_p"), call.scalar("eps", call.inputs[0].dtype)
    scale, threshold = constant(eps.code, keep_scale(rate)), drop_threshold(rate) << 16
    return {"eps": eps, "dropout": struct(scale, constant("I", threshold))}


def _forward(plan: PlanBuilder) -> RowLoop:
    call, view = plan.call, partial(View.of, plan.call)
    centered, drops = call.option("centered"), call.option("dropout_p") > 0
    outputs = [view("y"), _result(call, "y_narrow", call.option("narrow")), view("s")]
    weight, bias = view("weight", 1, is_parameter=True), view("bias", 0, is_parameter=True)
    inputs = [view("x"), view("branch"), weight, bias]
    rows = Rows.over(outputs, inputs, [view("seed")], [_result(call, "stats", centered)])
    flags = {"centered": centered, "drops": drops, "has_branch": call.has("branch")}
    return RowLoop(_FORWARD, rows, _members(call), flags)


def _backward(rule: Rule, plan: PlanBuilder) -> RowLoop:
    call, view = plan.call, partial(View.of, plan.call)
    outputs = [view("dx"), _result(call, "dbranch", call.option("of_branch"))]
    inputs = [view("s"), view("weight", 1, is_parameter=True), *map(view, _GRADIENTS)]
    rows = Rows.over(outputs, inputs, [view("stats"), view("seed")])
    wanted = {
        f"d{name}": rule.sums_columns and call.option(f"of_{name}") is not None
        for name in ("weight", "bias")
    }
    flags = {"centered": call.has("stats"), "drops": call.option("dropout_p") > 0, **wanted}
    members = _members(call)
    if flags["centered"]:
        del members["eps"]  # The statistics already hold it.
    sums = tuple(call.slot(name) for name in wanted if wanted[name])
    registers = _DROPOUT_REGISTERS * flags["drops"] + _WIDE_REGISTERS * (rows.itemsize > 2)
    return RowLoop(rule, rows, members, flags, sums, more_registers=registers)


register(RESIDUAL_NORM, WITH_SUM, cuda=cuda.variants(_FORWARD, _forward))
for _op in (GRAD, AFFINE_GRAD):
    _rule = Rule(_FOLDER, "ResidualNormGrad", sums_columns=_op is AFFINE_GRAD)
    register(_op, cuda=cuda.variants(_rule, partial(_backward, _rule)))
