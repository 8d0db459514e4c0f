"""`opkiln bench`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from opkiln.cli import models
from opkiln.cli.common import (
    Backends,
    Dtypes,
    Guests,
    Html,
    Json,
    Ops,
    Shapes,
    Timeout,
    console,
    one_operator,
    print_json,
    table,
    with_progress,
)
from opkiln.core.errors import OpkilnError
from opkiln.workbench.bench import baseline, page, runner
from opkiln.workbench.bench.api import compared
from opkiln.workbench.bench.table import rendered, workload_name
from opkiln.workbench.support import machine, selection


def bench(
    ops: Ops = None,
    backends: Backends = None,
    guests: Guests = None,
    variants: Annotated[bool, typer.Option("--variants", help="Time every variant.")] = False,
    shapes: Shapes = None,
    dtypes: Dtypes = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time the gradients.")] = False,
    compiled: Annotated[bool, typer.Option("--compile", help="Time torch.compile too.")] = False,
    whole_models: Annotated[
        bool, typer.Option("--models", help="Time whole models, eager against accelerated.")
    ] = False,
    html: Html = None,
    compare: Annotated[
        Path | None,
        typer.Option(
            metavar="OLD.json", help="Mark changes since the run that --json saved there."
        ),
    ] = None,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    if whole_models:
        if guests or variants or shapes or dtypes or backward or html or compare:
            raise OpkilnError("--models takes only models' names, --backend, --compile and --json")
        raise typer.Exit(models.bench(ops or [], backends or [], compiled, as_json))
    sizes = selection.shapes_named(shapes or [])
    choice = sizes, [selection.dtype_named(name) for name in dtypes or []], backward
    if sizes and not ops:
        raise OpkilnError("--shape needs an operator, as in: opkiln bench softmax --shape 512x512")
    named = selection.backends_named(backends or [])
    old = _earlier(compare, named) if compare else None
    if guests:
        settings = (named if backends else [], *choice)
        rows, _ = compared(one_operator(ops), guests, settings, (variants, compiled), timeout)
    else:
        work = with_progress(
            runner.work(ops or [], named, *choice), lambda w: f"{w[0].name} {w[1].shape}"
        )
        rows = [runner.bench(*each, variants, compiled) for each in work]
    if all(entry.status == "skipped" for row in rows for entry in row.entries):
        raise OpkilnError(f"{workload_name(rows[0])}: {rows[0].entries[0].message}")
    names = {row.backend: machine.backend_device_name(row.backend) for row in rows}
    changes = baseline.changes(old.rows, rows) if old else []
    if html:
        page.write(html, rows, names, machine.versions(), changes)
    if as_json:
        more = {"changes": list(map(asdict, changes))} if old else {}
        print_json(
            devices=names, versions=machine.versions(), results=list(map(asdict, rows)), **more
        )
    else:
        for device in dict.fromkeys(names.values()):
            print(rendered([row for row in rows if names[row.backend] == device], device))
        if changes:
            _print_changes(changes)
    if any(row.failed for row in rows) or any(each.change == "slower" for each in changes):
        raise typer.Exit(1)
    if old and not changes:
        raise OpkilnError(f"{compare} has no time for any of these workloads")


def _earlier(path: Path, backends: list[str]) -> baseline.Saved:
    old = baseline.read(path)
    if others := {machine.backend_device_name(each) for each in backends} - old.devices:
        raise OpkilnError(
            f"{path} was measured on {' and '.join(sorted(old.devices))}, so it says nothing of "
            f"changes on {others.pop()}"
        )
    return old


def _print_changes(changes: list[baseline.Change]) -> None:
    numbers = ("old us", "new us", "time")
    listing = table("workload", "kernel", *numbers, "change", numeric=numbers)
    for each in changes:
        times = f"{each.old_us:.1f}", f"{each.new_us:.1f}", f"{each.new_us / each.old_us - 1:+.0%}"
        mark = {"slower": "SLOWER", "same": ""}.get(each.change, each.change)
        listing.add_row(each.workload, each.kernel, *times, mark)
    console().print(listing)
    print("A change is over 5% (on a CPU 25%), beyond the quartiles, and not shared by PyTorch.")
