"""The BANG C variants of trace: a sum over a view of the diagonals, and a copy to that view."""

from opkiln.backends.bang import pointwise
from opkiln.backends.bang.steps import Steps, variant
from opkiln.backends.indexing import Axis, Space
from opkiln.core.registry import register_named
from opkiln.ops.reduce.bang import reduce
from opkiln.ops.trace.diagonals import Diagonals


def _forward(steps: Steps) -> None:
    d = Diagonals.of(steps.call)
    views = steps.view(1), steps.view(0)._replace(start=d.start)
    reduce(steps, "Sum", views, d.batch, Space((Axis(d.length, (d.step,)),)))


def _backward(steps: Steps) -> None:
    steps.zero(1)
    pointwise.copy(steps, Diagonals.of(steps.call).spreading(steps.call))


register_named("trace", bang=[variant("diagonal", _forward)])
register_named("trace_grad", bang=[variant("diagonal", _backward)])
