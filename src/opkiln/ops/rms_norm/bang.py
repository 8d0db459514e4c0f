"""The BANG C variant of rms_norm and its gradient."""

from pathlib import Path

from opkiln.backends.bang.steps import Steps, Tiles, variant
from opkiln.backends.indexing import Axis, ceil_div
from opkiln.core.plan import NULL, Buffer, Source, instance, struct
from opkiln.core.registry import register_named
from opkiln.ops.rms_norm.norm import WEIGHT_GRADIENT, eps_of, is_gradient, rows_of

_FEWEST_COLUMNS = 256  # for which one more task is worth its copies


def _plan(steps: Steps) -> None:
    call, tile = steps.call, steps.tile(4)
    rows, inputs = rows_of(call), len(call.inputs)
    if not rows.space.count:
        return steps.zero(WEIGHT_GRADIENT)
    roots = Buffer(steps.scratch(rows.space.count).slot) if is_gradient(call) else NULL

    def launch(entry: str, tiles: Tiles, jobs: int) -> None:
        source = Source((Path(__file__).with_name("rows.mlu"),), entry)
        steps.launch(source, struct(tiles.encoded, roots, eps_of(call)), jobs)

    views = [steps.view(slot) for slot in (inputs, *range(inputs))]
    axes = [Axis(rows.length, rows.steps), *rows.space.axes]
    by_rows = Tiles.of(axes, views, tile, 1)
    launch(instance("rms_norm", tile, is_gradient(call)), by_rows, rows.space.count)
    if is_gradient(call):
        axes = [Axis(size, (int(at == 0), *rest)) for at, (size, (_, *rest)) in enumerate(axes)]
        columns = min(tile, max(_FEWEST_COLUMNS, ceil_div(rows.length, steps.cores)))
        by_columns = Tiles.of(axes, [steps.view(WEIGHT_GRADIENT), *views[1:]], columns, 1)
        launch(instance("rms_norm_weight_grad", tile), by_columns, by_columns.across)


for _op in ("rms_norm", "rms_norm_grad"):
    register_named(_op, bang=[variant("tiled", _plan)])
