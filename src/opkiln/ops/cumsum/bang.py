"""The BANG C variant of cumsum. The gradient is the same kernel, on views that run backwards."""

from opkiln.backends.bang.steps import BangSteps, Tiles, variant
from opkiln.backends.indexing import Axis, ceil_div
from opkiln.backends.rows import Rows
from opkiln.core.builder import sources_beside
from opkiln.dispatch import register
from opkiln.ops.cumsum import CUMSUM, CUMSUM_GRAD

_SHORTEST_RUN = 128  # elements that lie side by side in one piece of a copy


def _plan(steps: BangSteps) -> None:
    rows, tile = Rows.of(steps.call), steps.tile(3)
    backwards = steps.call.op.is_gradient
    views = [
        steps.view(slot)._replace(start=(rows.length - 1) * step if backwards else 0)
        for slot, step in zip(rows.slots, rows.steps, strict=True)
    ]
    down = Axis(rows.length, tuple(-step if backwards else step for step in rows.steps))
    across, *batch = rows.space.axes
    columns = min(tile // rows.length, ceil_div(rows.space.count, steps.cores))
    columns = min(across.size, max(columns, _SHORTEST_RUN if rows.lie_side_by_side else 1))
    tiles = Tiles.of((across, down, *batch), views, columns, tile // columns)
    source = sources_beside(__file__)("cumsum.mlu", "cumsum", tile)
    steps.launch(source, tiles.encoded, tiles.across * tiles.batches)


register(CUMSUM, CUMSUM_GRAD, bang=[variant("tiled", _plan)])
