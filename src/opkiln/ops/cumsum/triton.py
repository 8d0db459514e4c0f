"""The Triton variant of cumsum. The gradient is the same kernel, run backwards."""

from functools import partial

from opkiln.backends.triton.steps import Steps, functions_beside, variant
from opkiln.core.dtypes import widened
from opkiln.core.registry import register_named
from opkiln.ops.rows import TRITON_SPACE, Rows


def _plan(backwards: bool, steps: Steps) -> None:
    rows = Rows.of(steps.call)
    cut = rows.cut_for_triton(steps.call, steps.choice("block", 8192))
    wide = widened(rows.tensors[0].dtype)
    y, x = (steps.tensor(1 - at, rows.space, at, step=step) for at, step in enumerate(rows.steps))
    totals = steps.scratch(rows.space.count * cut.room, wide) if cut.parts > 1 else 0
    for only_totals in (True, False)[cut.parts == 1 :]:
        steps.launch(
            functions_beside(__file__)("cumsum"),
            (cut.programs, cut.parts),
            steps.choice("warps", 8),
            y=y,
            x=x,
            totals=totals,
            count=rows.space.count,
            length=rows.length,
            part=cut.part,
            BACKWARDS=backwards,
            ONLY_TOTALS=only_totals,
            WIDE=wide,
            PARTS=cut.room,
            ROWS=cut.rows,
            BLOCK=cut.block,
        )


register_named("cumsum", triton=[variant("tiled", partial(_plan, False), space=TRITON_SPACE)])
register_named("cumsum_grad", triton=[variant("tiled", partial(_plan, True), space=TRITON_SPACE)])
