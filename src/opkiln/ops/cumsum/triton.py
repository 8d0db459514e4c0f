"""The Triton variant of cumsum. The gradient is the same kernel, run backwards."""

from opkiln.backends.rows import TRITON_SPACE, Rows
from opkiln.backends.triton.steps import TritonSteps, functions_beside, variant
from opkiln.core.dtypes import widened
from opkiln.dispatch import register
from opkiln.ops.cumsum import CUMSUM, CUMSUM_GRAD


def _plan(steps: TritonSteps) -> None:
    rows = Rows.of(steps.call)
    tiling = rows.triton_tiling(steps.call, steps.choice("block", 8192))
    wide = widened(rows.tensors[0].dtype)
    y, x = (steps.tensor(rows.slots[at], rows.space, at, step=rows.steps[at]) for at in (0, 1))
    totals = steps.scratch(rows.space.count * tiling.padded_parts, wide) if tiling.parts > 1 else 0
    for only_totals in (True, False) if tiling.parts > 1 else (False,):
        steps.launch(
            functions_beside(__file__)("cumsum"),
            (tiling.programs, tiling.parts),
            steps.choice("warps", 8),
            y=y,
            x=x,
            totals=totals,
            count=rows.space.count,
            length=rows.length,
            part=tiling.part,
            BACKWARDS=steps.call.op.is_gradient,
            ONLY_TOTALS=only_totals,
            WIDE=wide,
            PARTS=tiling.padded_parts,
            ROWS=tiling.rows,
            BLOCK=tiling.block,
        )


register(CUMSUM, CUMSUM_GRAD, triton=[variant("tiled", _plan, space=TRITON_SPACE)])
