"""The variants of reverse."""

from pathlib import Path

from opkiln.backends.bang import pointwise as bang
from opkiln.backends.pointwise import Loop, Operand, moving, operands
from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import TritonSteps, functions_beside
from opkiln.core.call import Call
from opkiln.dispatch import register
from opkiln.ops.common.pointwise_variants import cpp_variants
from opkiln.ops.reverse import REVERSE


def _loop(call: Call) -> Loop:
    y, x = operands(call, bits=True)
    shape, dim = x.info.shape, call.option("dim")
    if not shape or shape[dim] == 1:
        return moving(shape, y, x)

    def backwards(view: Operand) -> Operand:
        return view.from_index(dim, shape[dim] - 1).stepping(dim, -1)

    if not call.in_place:
        return moving(shape, y, backwards(x))
    half = list(shape)
    half[dim] //= 2  # An odd middle stays where it is.
    views = [y, backwards(y), x, backwards(x)]
    return Loop(Path(__file__).with_name("reverse.h"), "Swap", tuple(half), views)


def _in_triton(steps: TritonSteps) -> None:
    loop = _loop(steps.call)
    formula = functions_beside(__file__)("swap") if loop.functor == "Swap" else pointwise.IDENTITY
    pointwise.launch(steps, formula, loop.shape, loop.operands, bits=True)


register(
    REVERSE,
    **cpp_variants(_loop),
    triton=pointwise.variants(_in_triton),
    bang=[bang.over(_loop, Path(__file__).with_name("reverse.mlu"), bits=True)],
)
