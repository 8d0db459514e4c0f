"""The Triton variant of fnv1a."""

from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import Plain, Steps, functions_beside
from opkiln.core.registry import register_named
from opkiln.ops.fnv1a import loop_of


def _plan(steps: Steps) -> None:
    loop, rounds = loop_of(steps.call), Plain(*steps.call.options)
    formula = functions_beside(__file__)("fnv1a")
    pointwise.launch(steps, formula, loop.shape, loop.operands, (rounds,), bits=True)


register_named("fnv1a", triton=pointwise.variants(_plan))
