"""Gather evidence from a program's source and from the compilers."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opkiln.core.errors import CompileError
from opkiln.sim.cuda import nvcc
from opkiln.sim.cuda.build import promotions_to_double
from opkiln.sim.cuda.effort import Resources
from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.lines import Line
from opkiln.sim.report import Site
from opkiln.sim.staging import Program, read_source, staged_text
from opkiln.workbench.explain.advice import LoopShare
from opkiln.workbench.explain.banks import Array
from opkiln.workbench.user_code.loading.library import plain_name
from opkiln.workbench.user_code.loading.signatures import PreprocessedSource, functions_of, loops_of

_HOST_CLOCK = re.compile(r"\b(chrono|gettimeofday|clock_gettime|omp_get_wtime|\w*Timer|clock\s*\()")
_SHARED = re.compile(r"__shared__\b([^;]*);")
_ARRAY = re.compile(r"(\w+)\s*((?:\[[^\]]*\]\s*)+)")
_CONSTANT = re.compile(r"\bconst(?:expr)?\b[\w\s]*?\b(\w+)\s*=\s*([^;,]+)")
_ELEMENTS = {
    8: r"double|long|size_t|u?int64_t|(float|u?int)2",
    16: r"(float|u?int)4|double2",
    1: r"char|bool|u?int8_t",
    2: r"_*half|\w*bfloat16|short|u?int16_t",
    4: r"float|int|unsigned|u?int32_t|\w*(half|bfloat16)2",
}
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


def resources_of(program: Program, arch: int) -> dict[str, Resources] | None:
    """Return each kernel's registers and spills, or None if nvcc is absent or refuses the file."""
    with contextlib.suppress(CompileError):
        return resources_in(nvcc.assembler_report(program, arch)) if find_nvcc() else None
    return None


def has_host_clock(program: Program) -> bool:
    return bool(_HOST_CLOCK.search(staged_text(program)))


def shared_arrays(program: Program) -> dict[str, dict[str, Array]]:
    """Return the arrays that each function declares in shared memory."""
    source = PreprocessedSource.of(program)
    places = [(source.place(at), word) for at, word in enumerate(source.words)]
    values: dict[str, set[str]] = {}
    for name, value in _CONSTANT.findall(" ".join(source.words)):
        values.setdefault(name, set()).add(value)
    found: dict[str, dict[str, Array]] = {}
    for function in functions_of(source):
        text = " ".join(word for place, word in places if function.holds(*place))
        for declaration in _SHARED.findall(text):
            sizes = (n for n, kind in _ELEMENTS.items() if re.search(rf"\b({kind})\b", declaration))
            element = next(sizes, None)
            for name, brackets in _ARRAY.findall(declaration):
                lengths = re.findall(r"\[([^\]]*)\]", brackets)
                array = Array(len(lengths), element, _value_of(lengths[-1], values))
                found.setdefault(function.name, {})[name] = array
    return found


def _value_of(expression: str, constants: dict[str, set[str]], depth: int = 0) -> int | None:
    """Evaluate a sum of products of numbers and of constants that have one definition."""

    def factor(word: str) -> int:
        if word.isdecimal():
            return int(word)
        (definition,) = constants.get(word, set()) if depth < 8 else set()
        if (value := _value_of(definition, constants, depth + 1)) is None:
            raise ValueError(definition)
        return value

    text = re.sub(r"^\(([^()]*)\)$", r"\1", expression.replace(" ", ""))
    with contextlib.suppress(ValueError):
        return sum(math.prod(map(factor, term.split("*"))) for term in text.split("+"))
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


def is_near(line: Line, reached: Sequence[Line]) -> bool:
    """Tell whether a line lies among those that a kernel reached in its file."""
    numbers = [at.number for at in reached if at.file == line.file]
    return bool(numbers) and min(numbers) <= line.number <= max(numbers)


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
    total = sum(cost(site.counts) for site in sites)
    loops = loops_of(PreprocessedSource.of(program))
    shares = []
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
