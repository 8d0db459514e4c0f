"""`opkiln check`."""

from itertools import groupby
from typing import Annotated, Any

import torch
import typer
from rich.text import Text

from opkiln.cli.common import (
    Backends,
    Dtypes,
    Guests,
    IncludeDirs,
    Json,
    Ops,
    Sim,
    Timeout,
    card_named,
    console,
    one_operator,
    print_json,
    table,
    with_progress,
)
from opkiln.core.dtypes import dtype_names
from opkiln.core.errors import OpkilnError
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.workbench import check as checking
from opkiln.workbench.process.worker import Worker
from opkiln.workbench.support import selection
from opkiln.workbench.support.cards import simulating

_FAILURES_SHOWN = 20
_SIMULATED = {
    "cuda": "cuda ran in the simulator, as an sm_{arch} device, with every access checked",
    "triton": "triton ran in its interpreter, with every access checked",
    "pytorch": "pytorch ran on the simulated GPU, whose operators compute on the CPU",
    "phi": "the GPU kernels ran in the CUDA simulator, with every access checked",
    "bang": "bang ran in the simulator, as an mtp_592 device, with every access checked",
}


def check(
    ops: Ops = None,
    backends: Backends = None,
    guests: Guests = None,
    dtypes: Dtypes = None,
    include_dirs: IncludeDirs = None,
    arch: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Simulate this card: sm_75, sm_80, sm_86, sm_89 or sm_90."
        ),
    ] = None,
    sim: Sim = False,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    wanted = [selection.dtype_named(name) for name in dtypes or []]
    card, sim, records = card_named(arch), sim or bool(arch), []
    for what in guests or []:
        with Worker() as worker:
            records += worker.ask(
                timeout,
                checking.check_guest,
                one_operator(ops),
                what,
                wanted,
                sim,
                include_dirs or [],
                card,
            )
    if backends or not guests:
        with simulating(card):
            records += _check_ours(ops or [], backends or (["cuda"] if sim else []), wanted, sim)
    failed = any(record["failures"] for record in records)
    if as_json:
        print_json(ok=not failed, results=records)
    else:
        _print(records, card or DEFAULT_ARCH)
    raise typer.Exit(int(failed))


def _check_ours(
    ops: list[str], backends: list[str], dtypes: list[torch.dtype], sim: bool
) -> list[dict[str, Any]]:
    operators = selection.operators_named(ops)
    subjects = [
        subject
        for backend in selection.backends_named(backends)
        for subject in checking.subjects(
            operators, backend, selection.device_for(backend, sim), dtypes
        )
    ]
    if not subjects:
        raise OpkilnError(
            f"nothing to check: no such operator takes {dtype_names(dtypes) or 'that backend'}"
        )
    shown = with_progress(subjects, lambda s: f"{s.op.name} {s.backend} {s.variant or 'default'}")
    return [result.record() for _, result in zip(shown, checking.check(subjects), strict=True)]


def _kernel(record: dict[str, Any]) -> tuple[str, str, str]:
    name = f"{record['op']}.{record['overload']}".removesuffix(".default")
    return name, record["backend"], record["variant"]


def _print(records: list[dict[str, Any]], arch: int) -> None:
    counts = ("dtypes", "passed", "skipped", "failed")
    report = table("operator", "backend", "variant", *counts, "result", numeric=counts)
    notes = []
    for kernel, grouped in groupby(records, _kernel):
        group = list(grouped)
        passed, skipped = sum(r["passed"] for r in group), sum(r["skipped"] for r in group)
        failed = sum(len(r["failures"]) for r in group)
        result = Text("FAILED", "bold red") if failed else Text("ok", "green")
        result = result if passed or failed else Text("not checked", "yellow")
        notes += [f"skipped, for example: {r['skip_reason']}" for r in group if r["skipped"]][:1]
        if uncompared := [each for r in group for each in r["not_compared"]]:
            notes.append(
                f"{' '.join(kernel)}: the RMS error of {len(uncompared)} result(s) was not "
                f"compared with PyTorch's, since PyTorch raised; "
                f"for example: {uncompared[0]['message']}"
            )
        if excused := [(r["dtype"], each) for r in group for each in r["as_in_paddle"]]:
            dtype, first = excused[0]
            notes.append(
                f"{' '.join(kernel)}: {len(excused)} result(s) miss the accuracy rule, and pass "
                f"only because Paddle's own kernel gives the same; "
                f"for example: {dtype}, {first['case']}: {first['message']}"
            )
        report.add_row(*kernel, *map(str, (len(group), passed, skipped, failed)), result)
    failures = [
        f"{' '.join(_kernel(r))} {r['dtype']}, {f['case']}, {f['direction']}: {f['message']}"
        for r in records
        for f in r["failures"]
    ]
    notes += dict.fromkeys(
        _SIMULATED[r["backend"]].format(arch=arch) for r in records if r["simulated"]
    )
    notes += dict.fromkeys(note for record in records for note in record["notes"])
    out = console()
    out.print(report)
    for line in (*dict.fromkeys(notes), *failures[:_FAILURES_SHOWN]):
        out.print(line, soft_wrap=True)
    if len(failures) > _FAILURES_SHOWN:
        out.print(f"... and {len(failures) - _FAILURES_SHOWN} more, which --json lists")
    out.print(f"{sum(r['passed'] for r in records)} cases passed, {len(failures)} failed")
