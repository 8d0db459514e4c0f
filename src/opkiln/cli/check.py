"""`opkiln check`."""

from dataclasses import asdict
from itertools import groupby
from typing import Any

import typer
from rich.text import Text

from opkiln.cli.common import (
    Backends,
    Dtypes,
    Json,
    Ops,
    Sim,
    console,
    print_json,
    table,
    with_progress,
)
from opkiln.core.dtypes import dtype_name, dtype_names
from opkiln.core.errors import OpkilnError
from opkiln.workbench import check as checking
from opkiln.workbench import selection
from opkiln.workbench.check import Subject, Verdict

_FAILURES_SHOWN = 20
_SIMULATED = {
    "cuda": "cuda ran in the simulator, as an sm_80 device, with every access checked",
    "triton": "triton ran in its interpreter, with every access checked",
    "bang": "bang ran in the simulator, as an mtp_592 device, with every access checked",
}


def check(
    ops: Ops = None,
    backends: Backends = None,
    dtypes: Dtypes = None,
    sim: Sim = False,
    as_json: Json = False,
) -> None:
    """Check every variant against the float64 reference, forward and backward."""
    operators = selection.operators_named(ops or [])
    wanted = [selection.dtype_named(name) for name in dtypes or []]
    subjects = [
        subject
        for backend in selection.backends_named(backends or ["cuda"] * sim)
        for subject in checking.subjects(
            operators, backend, selection.device_for(backend, sim), wanted
        )
    ]
    if not subjects:
        raise OpkilnError(f"nothing to check: no such operator takes {dtype_names(wanted)}")
    steps = zip(with_progress(subjects, _label), checking.check(subjects), strict=True)
    verdicts = [verdict for _, verdict in steps]
    failed = any(verdict.failures for verdict in verdicts)
    if as_json:
        print_json(ok=not failed, results=list(map(_record, verdicts)))
    else:
        _print(verdicts)
    raise typer.Exit(int(failed))


def _label(subject: Subject) -> str:
    variant = subject.variant or "default"
    return f"{subject.op.name} {subject.backend} {variant} {dtype_name(subject.dtype)}"


def _record(verdict: Verdict) -> dict[str, Any]:
    subject = verdict.subject
    return {
        "op": subject.op.base,
        "overload": subject.op.overload,
        "backend": subject.backend,
        "variant": subject.variant or "default",
        "dtype": dtype_name(subject.dtype),
        "device": str(subject.device),
        "simulated": subject.simulated,
        "passed": verdict.passed,
        "skipped": verdict.skipped,
        "failures": list(map(asdict, verdict.failures)),
    }


def _print(verdicts: list[Verdict]) -> None:
    counts = ("dtypes", "passed", "skipped", "failed")
    report = table("operator", "backend", "variant", *counts, "result", numeric=counts)
    notes = []
    for (name, backend, variant), grouped in groupby(
        verdicts, lambda v: (v.subject.op.name, v.subject.backend, v.subject.variant)
    ):
        group = list(grouped)
        passed, skipped = sum(v.passed for v in group), sum(v.skipped for v in group)
        failed = sum(len(v.failures) for v in group)
        result = Text("FAILED", "bold red") if failed else Text("ok", "green")
        if skipped:
            notes.append(f"skipped, for example: {next(v.skip_reason for v in group if v.skipped)}")
        numbers = map(str, (len(group), passed, skipped, failed))
        report.add_row(name, backend, variant or "default", *numbers, result)
    failures = [
        f"{_label(verdict.subject)}, {failure.case}, {failure.direction}: {failure.message}"
        for verdict in verdicts
        for failure in verdict.failures
    ]
    simulated = (verdict.subject.backend for verdict in verdicts if verdict.subject.simulated)
    notes += [_SIMULATED[backend] for backend in dict.fromkeys(simulated)]
    out = console()
    out.print(report)
    for line in notes + failures[:_FAILURES_SHOWN]:
        out.print(line, soft_wrap=True)
    if len(failures) > _FAILURES_SHOWN:
        out.print(f"... and {len(failures) - _FAILURES_SHOWN} more, which --json lists")
    out.print(f"{sum(v.passed for v in verdicts)} cases passed, {len(failures)} failed")
