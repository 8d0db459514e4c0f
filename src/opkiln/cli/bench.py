"""`opkiln bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from opkiln.cli.common import (
    Backends,
    Dtypes,
    Json,
    Ops,
    Shapes,
    print_json,
    with_progress,
)
from opkiln.cli.timings import print_rows, workload_name
from opkiln.core.errors import OpkilnError
from opkiln.workbench import bench as benching
from opkiln.workbench import machine, selection


def bench(
    ops: Ops = None,
    backends: Backends = None,
    variants: Annotated[bool, typer.Option("--variants", help="Time every variant.")] = False,
    shapes: Shapes = None,
    dtypes: Dtypes = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time the gradients.")] = False,
    compiled: Annotated[bool, typer.Option("--compile", help="Add torch.compile.")] = False,
    as_json: Json = False,
) -> None:
    """Verify each workload, then time it beside the peers and the hardware's limit."""
    operators = selection.operators_named(ops or [])
    sizes = selection.shapes_named(shapes or [])
    types = [selection.dtype_named(name) for name in dtypes or []]
    if sizes and not ops:
        raise OpkilnError("--shape needs an operator, as in: opkiln bench softmax --shape 512x512")
    groups = selection.by_hardware(selection.backends_named(backends or []))
    devices = {group[0]: selection.hardware_for(group[0]) for group in groups}
    work = [
        (op, workload, able, devices[group[0]])
        for group in groups
        for op in sorted(operators, key=lambda op: op.name)
        for workload, able in benching.workloads_of(op, group, sizes, types, backward).items()
    ]
    if not work:
        raise OpkilnError(
            "nothing to time: see `opkiln list` for each operator's dtypes and gradient"
        )
    rows = [
        benching.bench(*each, variants, compiled)
        for each in with_progress(work, lambda each: f"{each[0].name} {each[1].shape}")
    ]
    if all(entry.status == "skipped" for row in rows for entry in row.entries):
        raise OpkilnError(f"{workload_name(rows[0])}: {rows[0].entries[0].message}")
    names = {name: machine.backend_device_name(name) for group in groups for name in group}
    if as_json:
        print_json(devices=names, versions=machine.versions(), results=list(map(asdict, rows)))
    else:
        for group in groups:
            print_rows([row for row in rows if row.backend in group], names[group[0]])
    raise typer.Exit(int(any(row.failed for row in rows)))
