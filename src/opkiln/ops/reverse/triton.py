"""The Triton variant of reverse."""

from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import Steps, functions_beside
from opkiln.core.registry import register_named
from opkiln.ops.reverse import loop_of


def _plan(steps: Steps) -> None:
    loop = loop_of(steps.call)
    formula = functions_beside(__file__)("swap") if loop.functor == "Swap" else pointwise.IDENTITY
    pointwise.launch(steps, formula, loop.shape, loop.operands, bits=True)


register_named("reverse", triton=pointwise.variants(_plan))
