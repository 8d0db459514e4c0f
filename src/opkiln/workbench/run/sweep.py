"""Run a program in its simulator once for each combination of some macros' values."""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.sim.bang.build import TASK_TYPE, task_type_named
from opkiln.sim.staging import Program, definitions, staged_text
from opkiln.workbench.run.program import Outcome, Settings, run_simulated

MOST_RUNS = 256
_MOST_AT_ONCE = 2  # Each run may take half of the machine's memory.


def combinations(program: Program, sweeps: Sequence[str]) -> list[dict[str, str]]:
    """Return the macros of each run, from sweeps of the form NAME=A,B.

    A name that the program never mentions is refused as a mistake.
    """
    text = "".join(map(staged_text, replace(program, defines={}).units()))
    words, values = set(re.findall(r"\w+", text)), {}
    for sweep in sweeps:
        name, _, listed = sweep.partition("=")
        choices = [value.strip() for value in re.split(r",(?![^()]*\))", listed)]
        if not all(choices) or name in values:
            raise OpkilnError(f"--sweep takes NAME=A,B,... once for each name, got {sweep!r}")
        definitions([f"{name}={value}" for value in choices])
        if program.is_bang and name not in words and name.upper() in (TASK_TYPE, "TYPE"):
            name = TASK_TYPE
            if wrong := next((value for value in choices if not task_type_named(value)), None):
                raise unknown_name(
                    "task type", wrong, ["Block", *(f"Union{2**n}" for n in range(4))]
                )
        elif name not in words:
            macros = re.findall(r"#[ \t]*define[ \t]+(\w+)", text)
            if program.is_bang:
                macros.append(TASK_TYPE)
            raise unknown_name("macro", name, macros or ["(it defines none)"], str(program.path))
        values[name] = choices
    if (count := math.prod(map(len, values.values()))) > MOST_RUNS:
        raise OpkilnError(f"that is {count} runs, and a sweep may have {MOST_RUNS}")
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def sweep(
    program: Program, runs: Sequence[Mapping[str, str]], settings: Settings
) -> Iterator[Outcome]:
    settings = replace(settings, echo=False, count=settings.check)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_AT_ONCE)) as pool:
        yield from pool.map(lambda run: run_simulated(program.defining(run), settings), runs)
