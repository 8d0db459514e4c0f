"""`opkiln run`."""

import re
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from opkiln.cli.common import (
    Arch,
    Defines,
    IncludeDirs,
    Json,
    Sim,
    Timeout,
    card_named,
    print_json,
    program_of,
)
from opkiln.cli.counters import print_counters
from opkiln.cli.sweep import run_sweep
from opkiln.core.errors import OpkilnError
from opkiln.sim.staging import read_source
from opkiln.workbench.run import program as running
from opkiln.workbench.run import python
from opkiln.workbench.run.program import Outcome
from opkiln.workbench.support.toolchains import why_no_gpu, why_not_hardware

_SOURCES = (".cu", ".cpp", ".cc", ".cxx", ".c")


class RunCommand(TyperCommand):
    """It counts the words after `--`, which the parser would not tell from those before."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = args[: args.index("--")] if "--" in args else args
        if "-m" in own and (end := own.index("-m") + 2) <= len(own):
            # As with `python -m`, all that follows the module's name is the module's.
            args = [*args[:end], "--", *args[end + (args[end : end + 1] == ["--"]) :]]
        ctx.meta["after_dashes"] = len(args) - 1 - args.index("--") if "--" in args else 0
        return super().parse_args(ctx, args)


def _split(file: Path, words: list[str], after_dashes: int) -> tuple[list[Path], list[str]]:
    """Return the source files, with a .cu file first, and the program's own arguments."""
    candidates = (
        words[: max(len(words) - after_dashes, 0)] if file.suffix.lower() in _SOURCES else []
    )
    more = list(takewhile(lambda word: Path(word).suffix.lower() in _SOURCES, candidates))
    files = {path.resolve(): path for path in (file, *map(Path, more))}.values()
    return sorted(files, key=lambda path: path.suffix.lower() != ".cu"), words[len(more) :]


def run(
    context: typer.Context,
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A .cu or .mlu file with a main(), a .py script or a notebook."
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MORE_FILES] [-- ARGUMENTS]",
            help="Its other .cu, .cpp and .c files; then its own arguments.",
        ),
    ] = None,
    is_module: Annotated[
        bool,
        typer.Option("-m", help="FILE is a Python module, and all that follows it is its own."),
    ] = False,
    defines: Defines = None,
    include_dirs: IncludeDirs = None,
    libraries: Annotated[
        list[str] | None,
        typer.Option("-l", metavar="NAME", help="Link with a library, such as cublas."),
    ] = None,
    sweeps: Annotated[
        list[str] | None,
        typer.Option("--sweep", metavar="NAME=A,B", help="Simulate each value, and compare."),
    ] = None,
    arch: Arch = None,
    sim: Sim = False,
    check: Annotated[
        bool, typer.Option(help="In the simulator, check every memory access.")
    ] = True,
    counters: Annotated[
        bool, typer.Option("--counters", help="Simulate, and count memory traffic by line.")
    ] = False,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Seed the order of blocks or tasks when checking.")
    ] = 0,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    if counters and not check:
        raise OpkilnError("--counters needs the checker; drop --no-check")
    if is_module or file.suffix.lower() in python.SUFFIXES:
        given = {"-D": defines, "-I": include_dirs, "-l": libraries, "--sweep": sweeps}
        if flag := next((f for f, v in {**given, "--counters": counters}.items() if v), None):
            raise OpkilnError(
                f"{flag} is for CUDA and BANG C programs; a script's own options go after --"
            )
        card = card_named(arch)
        simulated = _is_simulated(sim, lambda: why_no_gpu(card), as_json)
        is_default = getattr(context.get_parameter_source("timeout"), "name", "") == "DEFAULT"
        seconds = python.SECONDS if is_default else timeout
        settings = running.Settings(arguments or [], seconds, not as_json, check, False, seed)
        outcome = python.run_python(str(file) if is_module else file, card, simulated, settings)
        raise typer.Exit(_print(outcome, simulated, False, as_json))
    (first, *others), own = _split(file, arguments or [], context.meta["after_dashes"])
    for other in others:
        read_source(other)
    if wrong := [name for name in libraries or [] if not re.fullmatch(r"[\w.+-]+", name)]:
        raise OpkilnError(f"-l takes the name of a library, such as cublas, got {wrong[0]!r}")
    program = replace(
        program_of(first, defines, include_dirs, arch), others=others, libraries=libraries or ()
    )
    settings = running.Settings(own, timeout, not as_json, check, counters, seed)
    if sweeps:
        raise typer.Exit(run_sweep(program, sweeps, settings, as_json))
    aside = ", whose times are estimates" if program.is_bang else ""
    simulated = _is_simulated(sim or counters, lambda: why_not_hardware(program), as_json, aside)
    outcome = (running.run_simulated if simulated else running.run_on_hardware)(program, settings)
    raise typer.Exit(_print(outcome, simulated, counters, as_json))


def _is_simulated(
    is_asked: bool, why_not: Callable[[], str | None], as_json: bool, aside: str = ""
) -> bool:
    obstacle = None if is_asked else why_not()
    if obstacle and not as_json:
        print(f"opkiln: {obstacle}, so this runs in the simulator{aside}", file=sys.stderr)
    return is_asked or obstacle is not None


def _print(outcome: Outcome, simulated: bool, counters: bool, as_json: bool) -> int:
    """Return the command's exit status."""
    if as_json:
        print_json(simulated=simulated, **outcome.record())
    else:
        if counters and outcome.status is not None:
            print_counters(outcome.report, outcome.estimates)
        for finding in outcome.report.findings:
            print(finding, file=sys.stderr)
        for note in outcome.notes:
            print(f"opkiln: {note}", file=sys.stderr)
        if outcome.problem:
            prefix = "" if outcome.status is None else "opkiln: "  # A compiler's log needs none.
            print(prefix + outcome.problem, file=sys.stderr)
    return int(not outcome.ok)
