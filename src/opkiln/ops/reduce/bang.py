"""The BANG C variants of sum, amax and amax's gradient."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from opkiln.backends.bang.pointwise import elementwise, share_of
from opkiln.backends.bang.steps import Steps, Tiles, View, variant
from opkiln.backends.indexing import Axis, Space
from opkiln.core.plan import Source, instance
from opkiln.core.registry import register_named
from opkiln.ops.reduce.reduction import Reduction

_FILE = Path(__file__).with_name("reduce.mlu")
_FEWEST_TERMS = 64  # down a tile, so that partial results are a small part of the traffic


def reduce(steps: Steps, combiner: str, views: Sequence[View], kept: Space, terms: Space) -> None:
    """`views` are y, x and perhaps the peaks. `kept` has their strides, and `terms` x's."""
    tile = steps.tile(3)
    room = share_of(steps, kept.count * terms.count, tile)
    along = 0 < terms.inner.strides[0] < kept.inner.strides[1]
    rows = min(terms.inner.size, room if along else max(_FEWEST_TERMS, room // kept.inner.size))

    def tiles(y: View, results: Sequence[Axis], y_steps: Sequence[int]) -> Tiles:
        pairs = zip(terms.axes, y_steps, strict=True)
        down = [Axis(size, (step, x, 0)[: len(views)]) for (size, (x,)), step in pairs]
        across = [Axis(size, strides[: len(views)]) for size, strides in results]
        axes = (across[0], down[0], *across[1:], *down[1:])
        return Tiles.of(axes, (y, *views[1:]), room // max(rows, 1), rows)

    source = Source((_FILE,), instance("reduce", tile, combiner))
    whole = tiles(views[0], kept.axes, [0] * len(terms.axes))
    if whole.down == len(terms.axes) == 1:
        return steps.launch(source, whole.encoded, whole.count)
    into, out_of, y_steps, count = [], [], [], 1
    for size, (y, *others) in kept.axes:
        into.append(Axis(size, (count, *others)))
        out_of.append(Axis(size, (y, count)))
        count *= size
    for size in (whole.down, *(axis.size for axis in terms.axes[1:])):
        y_steps.append(count)
        count *= size
    partial_results = steps.scratch(count)
    first = tiles(partial_results, into, y_steps)
    steps.launch(source, first.encoded, first.count)
    parts = Space((Axis(count // kept.count, (kept.count,)),))
    final = "Sum" if combiner == "Ties" else combiner
    reduce(steps, final, (views[0], partial_results), Space(tuple(out_of)), parts)


def _plan(combiner: str, steps: Steps) -> None:
    reduction, inputs = Reduction.of(steps.call, combiner), len(steps.call.inputs)
    views = [steps.view(slot) for slot in (inputs, *range(inputs))]
    reduce(steps, combiner, views, reduction.kept, reduction.reduced)


for _op, _combiner in {"sum": "Sum", "amax": "Max", "amax_grad.ties": "Ties"}.items():
    register_named(_op, bang=[variant("tiled", partial(_plan, _combiner))])
register_named("amax_grad", bang=[elementwise(_FILE, "AmaxGrad")])
