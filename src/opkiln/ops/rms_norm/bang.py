"""The BANG C variant of rms_norm and its gradient."""

from opkiln.backends.bang.steps import BangSteps, Tiles, variant
from opkiln.backends.indexing import Axis, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.plan import NULL, Buffer, instance, struct
from opkiln.dispatch import register
from opkiln.ops.rms_norm import GRAD, RMS_NORM, rows_of

_FEWEST_COLUMNS = 256  # for which one more task is worth its copies


def _plan(steps: BangSteps) -> None:
    call, tile = steps.call, steps.tile(4)
    rows = rows_of(call)
    if not rows.space.count:
        return steps.zero(call.slot("dweight"))
    roots = Buffer(steps.scratch(rows.space.count).slot) if call.op.is_gradient else NULL

    def launch(entry: str, tiles: Tiles, jobs: int) -> None:
        source = sources_beside(__file__)("rows.mlu", entry)
        steps.launch(
            source, struct(tiles.encoded, roots, call.scalar("eps", call.tensor("x").dtype)), jobs
        )

    views = [steps.view(slot) for slot in rows.slots]
    axes = [Axis(rows.length, rows.steps), *rows.space.axes]
    by_rows = Tiles.of(axes, views, tile, 1)
    launch(instance("rms_norm", tile, call.op.is_gradient), by_rows, rows.space.count)
    if call.op.is_gradient:
        axes = [Axis(size, (int(at == 0), *rest)) for at, (size, (_, *rest)) in enumerate(axes)]
        columns = min(tile, max(_FEWEST_COLUMNS, ceil_div(rows.length, steps.cores)))
        by_columns = Tiles.of(axes, [steps.view(call.slot("dweight")), *views[1:]], columns, 1)
        launch(instance("rms_norm_weight_grad", tile), by_columns, by_columns.across)


register(RMS_NORM, GRAD, bang=[variant("tiled", _plan)])
