"""Gather evidence from a program's source and from the compilers."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opkiln.core.errors import CompileError
from opkiln.sim.cuda.build import promotions_to_double
from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.lines import Line
from opkiln.sim.report import Site
from opkiln.sim.staging import Program, read_source
from opkiln.workbench.explain.advice import LoopShare
from opkiln.workbench.explain.cuda import Resources
from opkiln.workbench.user_code.loading import nvcc
from opkiln.workbench.user_code.loading.library import plain_name
from opkiln.workbench.user_code.loading.signatures import PreprocessedSource, functions_of, loops_of

ARCH = 90
_ENTRY = re.compile(
    r"Compiling entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill stores"
    r".*?Used (\d+) registers",
    re.DOTALL,
)
_COMPARED = re.compile(r"(?:[<>]=?|[=!]=)\s*-?[\d.]+(?:e[-+]?\d+)?|[?:]\s*0\.0*(?!\d)")
_DOUBLE_CONSTANT = re.compile(r"(?<![\w.])(?:\d*\.\d+|\d+\.|\d+(?=e))(?:e[-+]?\d+)?(?![\w.])")


def resources_in(assembler_report: str) -> dict[str, Resources]:
    return {
        plain_name(symbol): Resources(int(registers), int(spilled), int(stack))
        for symbol, stack, spilled, registers in _ENTRY.findall(assembler_report)
    }


def resources_of(program: Program) -> dict[str, Resources] | None:
    """Return each kernel's registers and spills, or None if nvcc is absent or refuses the file."""
    with contextlib.suppress(CompileError):
        return resources_in(nvcc.assembler_report(program, ARCH)) if find_nvcc() else None
    return None


def doubles_in(program: Program) -> list[Line]:
    """Return the lines of device code on which a float is promoted to double."""
    on_device = [
        each for each in functions_of(PreprocessedSource.of(program)) if each.kind != "host"
    ]
    return [
        Line(file, line)
        for file, line in promotions_to_double(program)
        if any(function.holds(file, line) for function in on_device)
        and not _is_harmless(read_source(Path(file)).split("\n")[line - 1])
    ]


def _is_harmless(line: str) -> bool:
    """Tell whether a promotion to double on this line needs no advice.

    nvcc turns a comparison with a double constant back into float, and printf takes only doubles.
    """
    only_compares = _DOUBLE_CONSTANT.search(line) and not _DOUBLE_CONSTANT.search(
        _COMPARED.sub("", line)
    )
    return "printf" in line or bool(only_compares)


def loop_shares(
    program: Program, sites: Sequence[Site], cost: Callable[[Any], float]
) -> list[LoopShare]:
    """Return each loop's share of the cost, which includes the functions that it calls."""
    total, loops, shares = (
        sum(cost(site.counts) for site in sites),
        loops_of(PreprocessedSource.of(program)),
        [],
    )
    for start, last in loops:
        inside = [
            site.counts
            for site in sites
            if any(at.file == start.file and start.number <= at.number <= last for at in site.path)
        ]
        depth = sum(
            s.file == start.file and s.number < start.number and e >= last for s, e in loops
        )
        if inside and total:
            share = sum(map(cost, inside)) / total
            shares.append(LoopShare(inside[0].kernel, *start, last, depth, share))
    return shares
