"""`opkiln bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from opkiln.cli.common import (
    Backends,
    Dtypes,
    Guests,
    Json,
    Ops,
    Shapes,
    Timeout,
    one_operator,
    print_json,
    with_progress,
)
from opkiln.core.errors import OpkilnError
from opkiln.workbench import bench as benching
from opkiln.workbench import machine, selection
from opkiln.workbench.comparison import compared
from opkiln.workbench.timings import rendered, workload_name


def bench(
    ops: Ops = None,
    backends: Backends = None,
    guests: Guests = None,
    variants: Annotated[bool, typer.Option("--variants", help="Time every variant.")] = False,
    shapes: Shapes = None,
    dtypes: Dtypes = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time the gradients.")] = False,
    compiled: Annotated[bool, typer.Option("--compile", help="Add torch.compile.")] = False,
    timeout: Timeout = 60,
    as_json: Json = False,
) -> None:
    """Verify each workload, then time it beside the peers and the hardware's limit."""
    sizes = selection.shapes_named(shapes or [])
    choice = sizes, [selection.dtype_named(name) for name in dtypes or []], backward
    if sizes and not ops:
        raise OpkilnError("--shape needs an operator, as in: opkiln bench softmax --shape 512x512")
    named = selection.backends_named(backends or [])
    if guests:
        settings = (named if backends else [], *choice)
        rows, _ = compared(one_operator(ops), guests, settings, (variants, compiled), timeout)
    else:
        work = with_progress(
            benching.work(ops or [], named, *choice), lambda w: f"{w[0].name} {w[1].shape}"
        )
        rows = [benching.bench(*each, variants, compiled) for each in work]
    if all(entry.status == "skipped" for row in rows for entry in row.entries):
        raise OpkilnError(f"{workload_name(rows[0])}: {rows[0].entries[0].message}")
    names = {row.backend: machine.backend_device_name(row.backend) for row in rows}
    if as_json:
        print_json(devices=names, versions=machine.versions(), results=list(map(asdict, rows)))
    else:
        for device in dict.fromkeys(names.values()):
            print(rendered([row for row in rows if names[row.backend] == device], device))
    raise typer.Exit(int(any(row.failed for row in rows)))
