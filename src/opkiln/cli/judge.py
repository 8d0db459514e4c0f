"""`opkiln judge`."""

import os
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from opkiln.cli.batch import judge_batch
from opkiln.cli.common import (
    Arch,
    Defines,
    IncludeDirs,
    Json,
    Sim,
    Timeout,
    configured,
    console,
    print_json,
    program_of,
    table,
)
from opkiln.cli.folder import judge_folder
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.workbench.judge import dispatch
from opkiln.workbench.judge.judgement import Judgement

_TOLERANCES = ("rule", "site")
_WHERE = {
    "cuda": "in the CUDA simulator",
    "bang": "in the BANG C simulator",
    "triton": "in Triton's interpreter",
    "pytorch": "on the simulated GPU",
}


def judge(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="PROBLEM|DIR",
            help="A problem's name, KernelBench file or GPU MODE folder; or a folder of solutions.",
        ),
    ] = None,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A .cu, .py or .mlu solution.")
    ] = None,
    batch: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Judge its rows; the columns are problem and file."),
    ] = None,
    results: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Append a batch's results here; by default beside the CSV."
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            max=1024,
            help="Judge N solutions at once; by default one for each GPU, or else each core.",
        ),
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the batch on this Ray cluster.")
    ] = None,
    defines: Defines = None,
    include_dirs: IncludeDirs = None,
    arch: Arch = None,
    sim: Sim = False,
    compiled: Annotated[bool, typer.Option("--compile", help="Time torch.compile too.")] = False,
    untimed: Annotated[
        bool, typer.Option("--untimed", help="On a GPU, give only the verdict, and no times.")
    ] = False,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="On a GPU, run under compute-sanitizer, untimed.")
    ] = False,
    tolerance: Annotated[
        str,
        typer.Option(
            metavar="rule|site",
            help="Judge by opkiln's accuracy rule, or also accept the problem's own tolerance.",
        ),
    ] = "rule",
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    if tolerance.lower() not in _TOLERANCES:
        raise unknown_name("tolerance", tolerance, _TOLERANCES)
    if sanitize:
        _enter_sanitizer()
    settings: Any = {"simulate": sim, "seconds": timeout, "compiled": compiled}
    settings["timed"] = False if untimed or sanitize else None
    settings["site_tolerance"] = tolerance.lower() == "site"
    if batch and not name:
        like = configured(batch, defines, [each.absolute() for each in include_dirs or []], arch)
        raise typer.Exit(judge_batch(like, results, jobs, ray, settings, as_json))
    if batch or not name:
        raise OpkilnError("give PROBLEM FILE, or a folder, or --batch FILE.csv")
    if results or jobs or ray:
        raise OpkilnError("--results, --jobs and --ray are for --batch")
    if file is None:
        like = configured(Path(name), defines, include_dirs, arch)
        raise typer.Exit(judge_folder(like, settings, as_json))
    program = program_of(file, defines, include_dirs, arch, python=True)
    judgement = dispatch.judge(dispatch.problem_named(name), program, **settings)
    if as_json:
        print_json(**asdict(judgement))
    else:
        print_judgement(judgement)
    raise typer.Exit(int(judgement.verdict != "accepted"))


def _enter_sanitizer() -> None:
    """Replace this process with the same command under compute-sanitizer, unless it is there."""
    if os.environ.get("OPKILN_SANITIZING"):
        return
    if not (tool := shutil.which("compute-sanitizer")):
        raise OpkilnError("--sanitize needs compute-sanitizer, from the CUDA toolkit, on the PATH")
    environment = {**os.environ, "OPKILN_SANITIZING": "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    options = ["--target-processes", "all", "--error-exitcode", "1", "--log-file", "/dev/stderr"]
    os.execve(tool, [tool, *options, sys.executable, "-m", "opkiln", *sys.argv[1:]], environment)


def _counted(calls: dict[str, int]) -> str:
    return ", ".join(name + f" x{n}" * (n > 1) for name, n in calls.items()) or "none"


def print_judgement(judgement: Judgement) -> None:
    out, accepted = console(), judgement.verdict == "accepted"
    heading = Text(judgement.verdict, "bold green" if accepted else "bold red")
    where = f" {_WHERE[judgement.language]}" if judgement.simulated else ""
    lines = []
    if accepted:
        heading.append(
            f": {judgement.problem}, {judgement.passed} cases{where}", "not bold default"
        )
        lines.append(f"largest case checked in full: {judgement.largest}")
    else:
        heading.append(f": {judgement.problem}{where}", "not bold default")
        if judgement.case:
            lines.append(f"smallest failing case: {judgement.case}")
        # The findings are printed below, so a message that only quotes one is not repeated.
        if not any(finding.message in judgement.message for finding in judgement.findings):
            lines.append(judgement.message)
        if judgement.pattern:
            lines.append(f"diagnosis: {judgement.pattern}")
    if judgement.kernels or judgement.operators:
        own, others = map(_counted, (judgement.kernels, judgement.operators))
        lines.append(f"its own kernels: {own}; PyTorch's operators: {others}")
    if judgement.site_accepts:
        lines.append("The site's tolerance would accept it; --tolerance site judges by that.")
    if accepted or judgement.site_accepts or judgement.kernels:
        lines += (f"left out: {each}" for each in judgement.left_out)
    lines += map(str, judgement.findings)
    if judgement.output.strip() and not accepted:
        lines.append(f"its last output:\n{judgement.output[-600:].rstrip()}")
    out.print(heading, *lines, sep="\n", soft_wrap=True)
    if judgement.timings:
        rivals = [f"vs {name}" for name in judgement.timings[0].rivals_us]
        numbers = ["us", "spread", "of limit", *rivals, "first call ms"]
        listing = table("case", *numbers, numeric=numbers)
        for t in judgement.timings:
            listing.add_row(
                t.case,
                f"{t.median_us:.1f}",
                f"{(t.high_us - t.low_us) / 2 / t.median_us:.1%}",
                f"{t.share_of_limit:.0%}",
                *(f"{rival / t.median_us:.2f}x" for rival in t.rivals_us.values()),
                f"{t.first_call_us / 1e3:.1f}",
            )
        out.print(listing, "Whole calls, with a cold L2. Above 1.00x, yours is the faster.")
