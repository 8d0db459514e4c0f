"""`opkiln explain`."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from opkiln.cli.common import (
    Arch,
    Defines,
    Guests,
    Html,
    IncludeDirs,
    Json,
    Sim,
    Timeout,
    card_named,
    console,
    print_json,
    program_of,
    table,
)
from opkiln.cli.counters import place, print_estimates
from opkiln.core.errors import OpkilnError
from opkiln.sim.report import Report
from opkiln.sim.staging import Program
from opkiln.workbench.explain import page, subjects
from opkiln.workbench.explain.advice import Advice, Explanation
from opkiln.workbench.explain.guests import explain_guest
from opkiln.workbench.explain.variants import explain_operator
from opkiln.workbench.judge import problems
from opkiln.workbench.run.program import Settings
from opkiln.workbench.support.cards import simulating


def explain(
    name: Annotated[
        str, typer.Argument(metavar="PROBLEM|FILE|OP", help="A problem, a program or an operator.")
    ],
    rest: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE", help="A problem's solution, or a program's arguments."),
    ] = None,
    variant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Explain this variant of the operator.")
    ] = None,
    backend: Annotated[
        str, typer.Option(metavar="cuda|bang", help="Explain the operator on this backend.")
    ] = "cuda",
    shape: Annotated[
        str | None,
        typer.Option("--shape", metavar="SHAPE", help="The shape of the operator's input."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(metavar="NAME", help="A dtype, such as float32 or bf16.")
    ] = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="NAME", help="Explain only the kernel of this name.")
    ] = None,
    guests: Guests = None,
    defines: Defines = None,
    include_dirs: IncludeDirs = None,
    arch: Arch = None,
    sim: Sim = False,
    html: Html = None,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    program = None
    if guests and len(guests) > 1:
        if len(guests) > 2:
            raise OpkilnError(f"explain compares two versions, got {len(guests)} with --with")
        if kernel or html:
            raise OpkilnError("--kernel and --html are for one version; pass one --with")
        a, b = (explain_guest(name, each, shape, timeout, card_named(arch)) for each in guests)
        raise typer.Exit(_compare(a, b, as_json))
    if guests:
        explanation = explain_guest(name, guests[0], shape, timeout, card_named(arch))
    elif Path(name).suffix.lower() == ".py":
        if defines or include_dirs:
            raise OpkilnError("-D and -I are for CUDA and BANG C; a script's options go after --")
        program = Program(Path(name), arch=card_named(arch))
        explanation = subjects.explain_script(
            Path(name), program.arch, Settings(rest or (), timeout)
        )
    elif Path(name).suffix:
        program = program_of(Path(name), defines, include_dirs, arch)
        explanation = subjects.explain_program(program, Settings(rest or (), timeout))
    elif rest:
        if len(rest) > 1:
            raise OpkilnError(f"a problem takes one file, got {' '.join(rest)}")
        program = program_of(Path(rest[0]), defines, include_dirs, arch, python=True)
        explanation = subjects.explain_solution(problems.named(name), program, sim, timeout)
    else:
        with simulating(card_named(arch)):
            explanation = explain_operator(name, backend, variant, shape, dtype, sim or bool(arch))
    if kernel and not explanation.problem:
        explanation = explanation.only(kernel)
    if html:
        page.write(html, explanation, program.path if program else None)
    if as_json:
        print_json(**_record(explanation))
    else:
        _print(explanation, is_ours=not (program or guests))
    raise typer.Exit(int(bool(explanation.problem)))


def _record(explanation: Explanation) -> dict[str, Any]:
    record, report = asdict(replace(explanation, report=Report())), explanation.report
    del record["report"]
    counters = [*map(asdict, report.traffic), *map(asdict, report.lines)]
    return {"ok": not explanation.problem, **record, "counters": counters}


def _compare(a: Explanation, b: Explanation, as_json: bool) -> int:
    """Print why one version is slower than the other, and return the exit status."""
    failed = [side for side in (a, b) if side.problem]
    if idle := [side.subject for side in (a, b) if not side.kernels and not failed]:
        raise OpkilnError(f"only CUDA and Triton kernels can be compared; {idle[0]} launches none")
    causes = [] if failed else [*dict.fromkeys([*a.causes, *b.causes])]
    losses = {cause: a.causes.get(cause, 0) - b.causes.get(cause, 0) for cause in causes}
    if as_json:
        print_json(ok=not failed, sides=[_record(a), _record(b)], loss_us=losses)
        return int(bool(failed))
    for side in (a, b):
        _print(replace(side, notes=[], loops=[]), is_ours=False)
        console().print()
    if failed:
        return 1
    sign = math.copysign(1, sum(losses.values()))
    names = (a.subject, b.subject, "difference")
    listing = table("estimated us", *names, numeric=names)
    rows = [(c, a.causes.get(c, 0), b.causes.get(c, 0)) for c in causes]
    rows.sort(key=lambda row: -sign * losses[row[0]])
    ours, theirs = (sum(side.causes.values()) for side in (a, b))
    for cause, own, other in (*rows, ("in all", ours, theirs)):
        if max(own, other) >= 0.05:
            listing.add_row(cause, f"{own:,.1f}", f"{other:,.1f}", f"{own - other:+,.1f}")
    verdict = f"{a.subject} takes {ours / theirs:.2f} times as long as {b.subject} at this size."
    console().print(listing)
    console().print(verdict, *dict.fromkeys([*a.notes, *b.notes]), sep="\n", soft_wrap=True)
    return 0


def _print(explanation: Explanation, is_ours: bool) -> None:
    out = console()
    lines = [explanation.subject + (f" ({explanation.case})" if explanation.case else "")]
    if explanation.problem:
        lines.append(f"It fails: {explanation.problem}")
    if explanation.share_of_limit is not None:
        lines.append(f"Measured on the GPU: {explanation.share_of_limit:.0%} of the limit.")
    for finding in explanation.findings:
        lines.append(f"\n{finding}")
        if isinstance(finding, Advice):
            lines.append(f"  likely cost: {finding.cost_in_words}")
            lines.append(f"  shows the fix: opkiln explain {finding.example}")
    report = explanation.report
    was_counted = explanation.kernels or report.lines
    if not explanation.findings and not explanation.problem and was_counted:
        lines.append("No findings: the simulator's counts show nothing that is worth changing.")
    if is_ours and (files := [site.path[0].file for site in report.sites]):
        lines.append(f"\nIts source: {', '.join(dict.fromkeys(files))}")
    out.print(*lines, sep="\n", soft_wrap=True)
    if explanation.kernels:
        out.print()
        print_estimates(explanation.kernels)
    if explanation.loops:
        listing = table("kernel", "loop", "estimated share", numeric=["estimated share"])
        for loop in explanation.loops:
            where = f"{'  ' * loop.depth}{place(loop.file, loop.line)}-{loop.last_line}"
            listing.add_row(loop.kernel, where, f"{loop.share:.0%}")
        out.print(listing)
    for note in explanation.notes:
        out.print(note, soft_wrap=True)
