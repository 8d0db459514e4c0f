"""The BANG C variant of a reduction."""

from collections.abc import Sequence

from opkiln.backends.bang.pointwise import share_of
from opkiln.backends.bang.steps import BangSteps, Tiles, View, variant
from opkiln.backends.indexing import Axis, Space
from opkiln.core.builder import sources_beside
from opkiln.dispatch import register
from opkiln.ops.reduce import REDUCTIONS
from opkiln.ops.reduce.reduction import Reduction, slots_of

_FEWEST_TERMS = 64  # down a tile, so that partial results are a small part of the traffic


def reduce(
    steps: BangSteps, combiner: str, views: Sequence[View], kept: Space, terms: Space
) -> None:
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

    source = sources_beside(__file__)("reduce.mlu", "reduce", tile, combiner)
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


def _plan(steps: BangSteps) -> None:
    r = Reduction.of(steps.call)
    reduce(steps, r.combiner, list(map(steps.view, slots_of(steps.call))), r.kept, r.reduced)


register(*REDUCTIONS, bang=[variant("tiled", _plan)])
