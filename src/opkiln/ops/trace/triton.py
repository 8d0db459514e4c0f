"""The Triton variants of trace: a sum over a view of the diagonals, and a copy to that view."""

from opkiln.backends.indexing import Axis, Space
from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import Steps, variant
from opkiln.core.registry import register_named
from opkiln.ops.reduce.triton import SPACE, reduce
from opkiln.ops.trace.diagonals import Diagonals


def _forward(steps: Steps) -> None:
    d = Diagonals.of(steps.call)
    reduce(steps, "Sum", (1, 0), d.batch, Space((Axis(d.length, (d.step,)),)), d.start)


def _backward(steps: Steps) -> None:
    steps.zero(1)
    if (diagonals := Diagonals.of(steps.call)).length:
        pointwise.copy(steps, diagonals.spreading(steps.call))


register_named("trace", triton=[variant("diagonal", _forward, space=SPACE)])
register_named("trace_grad", triton=[variant("diagonal", _backward)])
