"""`opkiln run`."""

import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from opkiln.cli.common import Json, Sim, console, print_json, table
from opkiln.core.errors import OpkilnError
from opkiln.sim.report import Traffic
from opkiln.sim.staging import Program, read_source
from opkiln.workbench import run as running

_DEFINITION = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?:=([^\r\n]*))?(?<!\\)")


def run(
    file: Annotated[Path, typer.Argument(metavar="FILE.cu", help="A program with a main().")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="ARGUMENT", help="For the program, after `--`.")
    ] = None,
    defines: Annotated[
        list[str] | None,
        typer.Option("-D", metavar="NAME[=VALUE]", help="Define a macro, over the file's own."),
    ] = None,
    include_dirs: Annotated[
        list[Path] | None, typer.Option("-I", metavar="DIR", help="Look for headers here too.")
    ] = None,
    sim: Sim = False,
    check: Annotated[
        bool, typer.Option(help="In the simulator, check every memory access.")
    ] = True,
    counters: Annotated[
        bool, typer.Option("--counters", help="Simulate, and count memory traffic by line.")
    ] = False,
    seed: Annotated[
        int,
        typer.Option(metavar="N", help="Picks the order of blocks when checking."),
    ] = 0,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Stop the program after this long.")
    ] = 60,
    as_json: Json = False,
) -> None:
    """Build and run a CUDA program: on the GPU if there is one, else in the simulator."""
    if not timeout > 0:
        raise OpkilnError(f"--timeout must be a positive number of seconds, got {timeout:g}")
    if counters and not check:
        raise OpkilnError("--counters needs the checker; drop --no-check")
    program = _program(file, defines or [], include_dirs or [])
    settings = running.Settings(arguments or (), timeout, not as_json, check, counters, seed)
    obstacle = None if sim or counters else running.why_not_hardware()
    simulated = sim or counters or obstacle is not None
    if obstacle and not as_json:
        print(f"opkiln: {obstacle}, so this runs in the simulator", file=sys.stderr)
    outcome = (running.run_simulated if simulated else running.run_on_hardware)(program, settings)

    if as_json:
        print_json(
            ok=outcome.ok,
            simulated=simulated,
            status=outcome.status,
            problem=outcome.problem,
            stdout=outcome.stdout,
            stderr=outcome.stderr,
            findings=list(map(asdict, outcome.report.findings)),
            counters=list(map(asdict, outcome.report.traffic)),
        )
    else:
        if counters and outcome.status is not None:
            _print_counters(outcome.report.traffic)
        for finding in outcome.report.findings:
            print(finding, file=sys.stderr)
        if outcome.problem:
            print("opkiln: " * (outcome.status is not None) + outcome.problem, file=sys.stderr)
    raise typer.Exit(int(not outcome.ok))


def _program(file: Path, defines: list[str], include_dirs: list[Path]) -> Program:
    read_source(file)
    if file.suffix.lower() != ".cu":
        raise OpkilnError(f"cannot run {file}: the name of a CUDA program ends in .cu")
    for folder in include_dirs:
        if not folder.is_dir():
            raise OpkilnError(f"-I {folder}: there is no such folder")
    macros = {}
    for text in defines:
        if not (match := _DEFINITION.fullmatch(text)):
            raise OpkilnError(f"-D takes NAME or NAME=VALUE on one line, got {text!r}")
        macros[match[1]] = "1" if match[2] is None else match[2]
    return Program(file, macros, include_dirs)


def _print_counters(traffic: tuple[Traffic, ...]) -> None:
    numbers = ("width", "requests", "bytes", "sectors/request", "bank conflicts")
    report = table(
        "kernel", "line", "access", *numbers, numeric=numbers, title="Simulated memory traffic"
    )
    for row in traffic:
        is_global = row.space == "global"
        report.add_row(
            row.kernel,
            f"{Path(row.file).name}:{row.line}",
            f"{row.space} {row.access}",
            *(f"{number:,}" for number in (row.width, row.requests, row.bytes)),
            f"{row.sectors / row.requests:.1f}" if is_global else "",
            "" if is_global else f"{row.bank_conflicts:,}",
        )
    console().print(report)
