"""The Triton variant of rms_norm and its gradient."""

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.rows import TRITON_SPACE
from opkiln.backends.triton.steps import Plain, TritonSteps, functions_beside, variant
from opkiln.core.dtypes import widened
from opkiln.dispatch import register
from opkiln.ops.rms_norm import GRAD, RMS_NORM, rows_of

_kernel = functions_beside(__file__)
_LARGEST_BLOCK, _COLUMNS = 8192, 32


def _plan(steps: TritonSteps) -> None:
    call = steps.call
    rows, wide = rows_of(call), widened(call.tensor("x").dtype)
    count, block = rows.space.count, min(_LARGEST_BLOCK, power_of_two_from(rows.length))
    together = max(1, min(steps.choice("block", 2048) // block, power_of_two_from(count)))
    warps = steps.choice("warps", max(4, together * block // 512))
    y, *inputs = (
        steps.tensor(s, rows.space, at, step=rows.steps[at]) for at, s in enumerate(rows.slots)
    )
    problem = {
        "y": y,
        "inputs": tuple(inputs),
        "eps": call.scalar("eps", call.tensor("x").dtype),
        "count": Plain(count),
    }
    problem |= {"length": rows.length, "WIDE": wide, "ROWS": together, "BLOCK": block}
    programs = ceil_div(count, together)
    if not call.op.is_gradient:
        return steps.launch(_kernel("forward"), programs, warps, p=problem)
    if not count:
        return steps.zero(call.slot("dweight"))
    parts = min(programs, ceil_div(16 * call.target.processors, warps))
    partials = steps.scratch(parts * rows.length, wide)
    steps.zero(partials.slot)
    steps.launch(_kernel("gradient"), parts, warps, p=problem, partials=partials)
    steps.launch(
        _kernel("add_parts"),
        ceil_div(rows.length, _COLUMNS),
        8,
        sums=steps.pointer(call.slot("dweight")),
        partials=partials,
        parts=Plain(parts),
        length=rows.length,
        COLUMNS=_COLUMNS,
    )


register(RMS_NORM, GRAD, triton=[variant("block", _plan, space=TRITON_SPACE)])
