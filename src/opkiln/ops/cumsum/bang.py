"""The BANG C variant of cumsum. The gradient is the same kernel, on views that run backwards."""

from functools import partial
from pathlib import Path

from opkiln.backends.bang.steps import Steps, Tiles, variant
from opkiln.backends.indexing import Axis, ceil_div
from opkiln.core.plan import Source, instance
from opkiln.core.registry import register_named
from opkiln.ops.rows import Rows

_SHORTEST_RUN = 128  # elements that lie side by side in one piece of a copy


def _plan(backwards: bool, steps: Steps) -> None:
    rows, tile = Rows.of(steps.call), steps.tile(3)
    views = [
        steps.view(slot)._replace(start=backwards * (rows.length - 1) * step)
        for slot, step in zip((1, 0), rows.steps, strict=True)
    ]
    down = Axis(rows.length, tuple(-step if backwards else step for step in rows.steps))
    across, *batch = rows.space.axes
    columns = min(tile // rows.length, ceil_div(rows.space.count, steps.cores))
    columns = min(across.size, max(columns, _SHORTEST_RUN if rows.lie_side_by_side else 1))
    tiles = Tiles.of((across, down, *batch), views, columns, tile // columns)
    source = Source((Path(__file__).with_name("cumsum.mlu"),), instance("cumsum", tile))
    steps.launch(source, tiles.encoded, tiles.across * tiles.batches)


register_named("cumsum", bang=[variant("tiled", partial(_plan, False))])
register_named("cumsum_grad", bang=[variant("tiled", partial(_plan, True))])
