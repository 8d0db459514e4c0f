"""The plans of mixed_linear and its gradient, which are casts around other operators' plans."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from opkiln.backends.cpu.pointwise import simd
from opkiln.backends.cuda.pointwise import vectorized
from opkiln.backends.pointwise import Loop, Operand
from opkiln.backends.rows import View
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.contract import Operator
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Work
from opkiln.core.registry import Variant
from opkiln.core.tensors import dense
from opkiln.dispatch import register
from opkiln.ops.common.nesting import Nesting
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.cuda import widening as widening_product
from opkiln.ops.mixed_linear import GRAD, MIXED_LINEAR
from opkiln.ops.reduce import SUM
from opkiln.ops.reduce.cuda import widening as widening_sum


def _cast(plan: PlanBuilder, out: View, x: View) -> None:
    operands = [
        Operand(each.slot, each.info, each is out, cpp_type(each.info.dtype), each.info.strides)
        for each in (out, x)
    ]
    launch = vectorized if plan.call.target.backend == "cuda" else simd
    if out.info.numel:
        plan.add(launch(Loop(Path(__file__).with_name("cast.h"), "Cast", out.info.shape, operands)))


def _as_linear_takes_it(call: Call, weight: View) -> View:
    return weight.transposed() if call.option("is_transposed") else weight


def _forward(plan: PlanBuilder) -> None:
    x, weight, bias, y, narrow = (
        View.of(plan.call, name) for name in ("x", "weight", "bias", "y", "narrow")
    )
    _cast(plan, narrow, weight)
    if plan.call.has("bias"):
        wide, bias = bias, View.scratch(plan, bias.info.shape, x.info.dtype)
        _cast(plan, bias, wide)
    Nesting(plan).run(LINEAR, y, [x, _as_linear_takes_it(plan.call, narrow), bias], None)


def _backward(plan: PlanBuilder) -> None:
    call, nested, view = plan.call, Nesting(plan), partial(View.of, plan.call)
    dy, x = (nested.as_rows(name, trailing=1) for name in ("dy", "x"))

    def in_float32(
        op: Operator, planner: Callable[[Call], Work | None], out: View, *arguments: Any
    ) -> None:
        """Where no kernel can store its float32 sums, they are rounded and then widened."""
        if not nested.attempt(op, planner, out, *arguments):
            rounded = nested.room("rounded", dense(out.info.shape, x.info.dtype))
            nested.run(op, rounded, *arguments)
            _cast(plan, out, rounded)

    if call.option("for_bias"):  # This goes first, while much of dy is still in the cache.
        in_float32(SUM, widening_sum, view("dbias"), [dy], (0,), False)
    if call.option("for_x"):
        dx = View(call.slot("dx"), dense(x.info.shape, x.info.dtype))
        nested.run(MATMUL, dx, [dy, _as_linear_takes_it(call, view("narrow"))])
    left, right = (x, dy) if call.option("is_transposed") else (dy, x)
    in_float32(MATMUL, widening_product, view("dweight"), [left.transposed(), right])


for _op, _build in ((MIXED_LINEAR, _forward), (GRAD, _backward)):
    _variants = [Variant("nested", PlanBuilder.planner(_build))]
    register(_op, cuda=_variants, cpu=_variants)
