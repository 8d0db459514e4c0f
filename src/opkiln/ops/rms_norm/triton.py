"""The Triton variant of rms_norm and its gradient."""

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.triton.steps import Plain, Steps, functions_beside, variant
from opkiln.core.dtypes import widened
from opkiln.core.registry import register_named
from opkiln.ops.rms_norm.norm import WEIGHT_GRADIENT, eps_of, is_gradient, rows_of
from opkiln.ops.rows import TRITON_SPACE

_kernel = functions_beside(__file__)
_LARGEST_BLOCK, _COLUMNS = 8192, 32


def _plan(steps: Steps) -> None:
    call = steps.call
    rows, wide = rows_of(call), widened(call.inputs[0].dtype)
    count, block = rows.space.count, min(_LARGEST_BLOCK, power_of_two_from(rows.length))
    together = max(1, min(steps.choice("block", 2048) // block, power_of_two_from(count)))
    warps = steps.choice("warps", max(4, together * block // 512))
    slots = (len(call.inputs), *range(len(call.inputs)))
    y, *inputs = (
        steps.tensor(s, rows.space, at, step=rows.steps[at]) for at, s in enumerate(slots)
    )
    problem = {"y": y, "inputs": tuple(inputs), "eps": eps_of(call), "count": Plain(count)}
    problem |= {"length": rows.length, "WIDE": wide, "ROWS": together, "BLOCK": block}
    programs = ceil_div(count, together)
    if not is_gradient(call):
        return steps.launch(_kernel("forward"), programs, warps, p=problem)
    if not count:
        return steps.zero(WEIGHT_GRADIENT)
    parts = min(programs, ceil_div(16 * call.target.processors, warps))
    partials = steps.scratch(parts * rows.length, wide)
    steps.zero(partials.slot)
    steps.launch(_kernel("gradient"), parts, warps, p=problem, partials=partials)
    steps.launch(
        _kernel("add_parts"),
        ceil_div(rows.length, _COLUMNS),
        8,
        sums=steps.pointer(WEIGHT_GRADIENT),
        partials=partials,
        parts=Plain(parts),
        length=rows.length,
        COLUMNS=_COLUMNS,
    )


for _op in ("rms_norm", "rms_norm_grad"):
    register_named(_op, triton=[variant("block", _plan, space=TRITON_SPACE)])
