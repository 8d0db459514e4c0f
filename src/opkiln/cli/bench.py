"""`opkiln bench`."""

from dataclasses import asdict
from typing import Annotated

import torch
import typer

from opkiln.cli.common import Backends, Dtypes, Json, Ops, console, print_json, table, with_progress
from opkiln.core.errors import OpkilnError
from opkiln.workbench import bench as benching
from opkiln.workbench import machine, selection
from opkiln.workbench.bench import Entry, Row

Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", help="The input's shape, such as 4096x4096 or 2^27; repeatable."),
]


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
    sizes = [selection.shape_named(text) for text in shapes or []]
    types = [selection.dtype_named(name) for name in dtypes or []]
    if sizes and not ops:
        raise OpkilnError("--shape needs an operator, as in: opkiln bench softmax --shape 512x512")
    devices = {
        name: selection.hardware_for(name) for name in selection.backends_named(backends or [])
    }
    work = [
        (op, workload, backend, device)
        for backend, device in devices.items()
        for op in sorted(operators, key=lambda op: op.name)
        for workload in benching.workloads(op, device, sizes, types, backward)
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
        raise OpkilnError(f"{_workload(rows[0])}: {rows[0].entries[0].message}")
    if as_json:
        names = {backend: machine.device_name(device) for backend, device in devices.items()}
        print_json(devices=names, versions=machine.versions(), results=list(map(asdict, rows)))
    else:
        for backend, device in devices.items():
            _print([row for row in rows if row.backend == backend], device)
    raise typer.Exit(int(any(row.failed for row in rows)))


def _workload(row: Row) -> str:
    words = [row.op, row.dtype, "x".join(map(str, row.shape)), row.note, "backward" * row.backward]
    return " ".join(filter(None, words))


def _name(entry: Entry) -> str:
    variant = f" {entry.variant}" if entry.variant and entry.name == "opkiln" else ""
    return entry.name + variant + " *" * entry.default


def _print(rows: list[Row], device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    numbers = ["us", "spread", "vs peer", "of limit", *["host us"] * on_gpu]
    report = table(
        "workload", "kernel", *numbers, numeric=numbers, title=machine.device_name(device)
    )
    notes = []
    for row in rows:
        for position, entry in enumerate(row.entries):
            cells = _figures(entry)[: len(numbers)]
            first = "" if position else _workload(row)
            report.add_row(first, _name(entry), *cells, style="bold" if entry.default else None)
            if entry.message:
                reason = (
                    entry.message.strip().partition("\n")[0]
                    if entry.variant is None
                    else entry.message
                )
                notes.append(f"{_workload(row)}, {_name(entry)}: {reason}")
    out = console()
    out.print(report)
    cache = "device time, cold L2" if on_gpu else "wall time, warm caches"
    out.print(
        f"Each kernel was verified against float64 before it was timed. * is the default.\n"
        f"us: the median {cache}. spread: half the quartiles' range.\n"
        "vs peer: the best peer's time over this one.\n"
        "of limit: the time of PyTorch's copy or matmul for as much work, over this one."
    )
    if any("small pages" in entry.name for row in rows for entry in row.entries):
        out.print("small pages: the same kernel, without the huge pages opkiln asks for.")
    for note in notes:
        out.print(note, soft_wrap=True)


def _figures(entry: Entry) -> list[str]:
    if entry.median_us is None or entry.low_us is None or entry.high_us is None:
        return [entry.status if entry.status == "skipped" else entry.status.upper()]
    return [
        f"{entry.median_us:.1f}",
        f"{(entry.high_us - entry.low_us) / 2 / entry.median_us:.1%}",
        f"{entry.speedup:.2f}x" if entry.speedup else "",
        f"{entry.share_of_limit:.0%}",
        f"{entry.host_us:.1f}" if entry.host_us else "",
    ]
