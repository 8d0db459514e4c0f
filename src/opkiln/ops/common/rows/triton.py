"""Plan the Triton row kernels, in backends/triton/row_kernels.py."""

from pathlib import Path
from typing import Any

import opkiln.backends.triton
from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.rows import GROUPS, TRITON_SPACE, Rows
from opkiln.backends.triton.steps import Function, Plain, TritonSteps, variant
from opkiln.core.registry import Variant
from opkiln.ops.common.rows import Describe, RowLoop, add_each

_KERNELS = Path(opkiln.backends.triton.__file__).with_name("row_kernels.py")
_LARGEST_BLOCK, _COLUMNS = 8192, 32


def variants(describe: Describe) -> list[Variant]:
    return [variant("block", lambda steps: add(steps, describe(steps)), space=TRITON_SPACE)]


def add(steps: TritonSteps, loop: RowLoop) -> None:
    add_each(steps, loop, _launch)


def _tensors(steps: TritonSteps, rows: Rows, group: str) -> tuple[dict[str, Any], ...]:
    """Describe a group's tensors. One with several values for each row counts once for each."""
    described = []
    for at in rows.group(group):
        member, step = rows.members[at], rows.steps[at]
        view = member.view
        kind = {"ABSENT": member.is_absent, "DEFAULT": view.default, "PARAMETER": view.is_parameter}
        for value in range(member.values):
            place = {"start": view.start + value * step, "step": step}
            where = {} if member.is_absent else steps.tensor(view.slot, rows.space, at, **place)
            described.append(where | kind)
    return tuple(described)


def _launch(steps: TritonSteps, loop: RowLoop) -> None:
    rule, rows = loop.rule, loop.rows
    # The interpreter's masked load of a single element gives NaN where it should give 0.
    count, block = rows.space.count, min(_LARGEST_BLOCK, power_of_two_from(max(2, rows.length)))
    together = max(1, min(steps.choice("block", 2048) // block, power_of_two_from(count)))
    warps = steps.choice("warps", max(4, together * block // 512))
    problem: dict[str, Any] = {group: _tensors(steps, rows, group) for group in GROUPS}
    problem |= {"count": Plain(count), "length": rows.length, **loop.members}
    problem |= {name.upper(): flag for name, flag in loop.flags.items()}
    problem |= {"WIDE": loop.wide, "ROWS": together, "BLOCK": block, "SUMMARIZES": rule.summarizes}
    used = {
        "summarize": rule.summarizes,
        "merge": rule.summarizes,
        "conclude": bool(problem["row_outputs"]),
        "map": rule.maps,
    }
    file = rule.folder / "triton_kernels.py"
    problem |= {name.upper(): Function(file, f"{rule.name}.{name}") for name in used if used[name]}

    programs, is_held = ceil_div(count, together), rows.length <= block
    if loop.column_sums:
        programs = min(programs, ceil_div(16 * steps.call.target.processors, warps))
    partials = tuple(steps.scratch(programs * rows.length, loop.wide) for _ in loop.column_sums)
    for scratch in () if is_held else partials:
        steps.zero(scratch.slot)
    kernel = Function(_KERNELS, "held" if is_held else "streamed")
    steps.launch(kernel, programs, warps, p=problem, partials=partials)
    for slot, scratch in zip(loop.column_sums, partials, strict=True):
        steps.launch(
            Function(_KERNELS, "add_parts"),
            ceil_div(rows.length, _COLUMNS),
            8,
            sums=steps.pointer(slot),
            partials=scratch,
            parts=Plain(programs),
            length=rows.length,
            COLUMNS=_COLUMNS,
        )
