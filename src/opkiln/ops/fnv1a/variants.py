"""The variants of fnv1a."""

from pathlib import Path

from opkiln.backends.pointwise import Loop, operands
from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import Plain, TritonSteps, functions_beside
from opkiln.core.call import Call
from opkiln.core.plan import constant, struct
from opkiln.dispatch import register
from opkiln.ops.common.pointwise_variants import cpp_variants
from opkiln.ops.fnv1a import FNV1A


def _loop(call: Call) -> Loop:
    members = struct(constant("i", call.option("rounds")))
    shape, views = call.tensor("x").shape, operands(call, bits=True)
    return Loop(Path(__file__).with_name("fnv1a.h"), "Fnv1a", shape, views, members)


def _in_triton(steps: TritonSteps) -> None:
    loop, rounds = _loop(steps.call), Plain(steps.call.option("rounds"))
    formula = functions_beside(__file__)("fnv1a")
    pointwise.launch(steps, formula, loop.shape, loop.operands, (rounds,), bits=True)


register(FNV1A, **cpp_variants(_loop), triton=pointwise.variants(_in_triton))
