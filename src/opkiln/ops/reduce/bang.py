"""The BANG C variants of a reduction, best first."""

import math
from collections.abc import Sequence

from opkiln.backends.bang.pointwise import share_of
from opkiln.backends.bang.steps import SPACE, BangSteps, Tiles, View, variant
from opkiln.backends.indexing import Axis, Space, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.plan import Buffer, constant, struct
from opkiln.dispatch import register
from opkiln.ops.reduce import REDUCTIONS
from opkiln.ops.reduce.reduction import Reduction, slots_of

_FEWEST_TERMS = 64  # down a tile, so that partial results are a small part of the traffic
_FEWEST_RESULTS = 64  # across a tile, where they lie side by side, so that a copy's pieces are long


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


def _tiled(steps: BangSteps) -> None:
    r = Reduction.of(steps.call)
    reduce(steps, r.combiner, list(map(steps.view, slots_of(steps.call))), r.kept, r.reduced)


def _streamed(steps: BangSteps) -> None:
    r = Reduction.of(steps.call)
    tile = steps.tile(5 if r.peaks else 4.01)
    views = list(map(steps.view, slots_of(steps.call)))
    room = share_of(steps, r.kept.count * r.reduced.count, tile)
    if r.results_lie_side_by_side:
        columns = min(room, r.kept.inner.size, max(_FEWEST_RESULTS, r.kept.count // steps.cores))
    else:
        columns = max(1, room // max(r.reduced.inner.size, 1))
    down = [Axis(size, (0, x, 0)[: len(views)]) for size, (x,) in r.reduced.axes]
    across = [Axis(size, strides[: len(views)]) for size, strides in r.kept.axes]
    axes = (across[0], down[0], *down[1:], *across[1:])
    tiles = Tiles.of(axes, views, columns, room // min(columns, across[0].size))
    layers = math.prod(axis.size for axis in down[1:])
    jobs = tiles.across * tiles.batches // layers

    def turns(union: int) -> int:
        """Count the steps of the busiest core. Meeting at a barrier costs about two."""
        sharers = max(1, 4 * union)
        rounds = ceil_div(jobs, steps.cores // sharers)
        return rounds * (ceil_div(tiles.down * layers, sharers) + 2 * bool(union))

    # The shares of all of a Union's cores must fit one tile.
    widest = min(steps.widest_union, tile // (4 * tiles.columns))
    best = min((union for union in SPACE["union"] if union <= widest), key=turns)
    union = max(each for each in SPACE["union"] if each <= min(steps.choice("union", best), widest))
    shares = steps.scratch(max(1, jobs * 4 * union * tiles.columns))
    source = sources_beside(__file__)("streamed.mlu", "reduce_streamed", tile, r.combiner)
    argument = struct(tiles.encoded, Buffer(shares.slot), constant("q", layers))
    steps.launch(source, argument, jobs * max(1, 4 * union), union)


register(*REDUCTIONS, bang=[variant("streamed", _streamed), variant("tiled", _tiled)])
