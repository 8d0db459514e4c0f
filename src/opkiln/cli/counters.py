"""Print tables of what the simulators counted."""

from collections.abc import Sequence
from pathlib import Path

from opkiln.cli.common import console, table
from opkiln.sim.cuda.cost import KernelEstimate
from opkiln.sim.report import Report, Traffic

ESTIMATE = "Times are estimates from a model with assumed constants, not measurements."


def place(file: str, line: int) -> str:
    return f"{Path(file).name}:{line}"


def print_counters(report: Report, estimates: Sequence[KernelEstimate]) -> None:
    if report.kernels:
        _print_kernels(report)
        _print_lines(report)
        console().print(ESTIMATE)
    else:
        _print_traffic(report.traffic)
        if estimates:
            print_estimates(estimates)
            console().print("Times are estimates from a cost model, not measurements.")


def print_estimates(estimates: Sequence[KernelEstimate]) -> None:
    numbers = ("launches", "blocks", "threads", "estimated us each")
    listing = table("kernel", *numbers, "limited by", numeric=numbers)
    for k in estimates:
        counts = (f"{number:,}" for number in (k.launches, k.blocks, k.threads))
        listing.add_row(k.kernel, *counts, f"{k.estimated_us / k.launches:,.1f}", k.limited_by)
    console().print(listing)


def _print_traffic(traffic: tuple[Traffic, ...]) -> None:
    numbers = ("width", "requests", "bytes", "sectors/request", "bank conflicts")
    listing = table(
        "kernel", "line", "access", *numbers, numeric=numbers, title="Simulated memory traffic"
    )
    for row in traffic:
        is_global = row.space == "global"
        listing.add_row(
            row.kernel,
            place(row.file, row.line),
            f"{row.space} {row.access}",
            *(f"{number:,}" for number in (row.width, row.requests, row.bytes)),
            f"{row.sectors / row.requests:.1f}" if is_global else "",
            "" if is_global else f"{row.bank_conflicts:,}",
        )
    console().print(listing)


def _print_kernels(report: Report) -> None:
    numbers = ("launches", "NRAM", "GDRAM bytes", "x minimum", "balance", "estimated us")
    listing = table("kernel", "tasks", *numbers, numeric=numbers, title="Simulated kernels")
    for k in report.kernels:
        listing.add_row(
            k.kernel,
            f"{k.tasks} {k.task_type}",
            *(f"{number:,}" for number in (k.launches, k.nram_bytes, k.gdram_bytes)),
            f"{k.gdram_bytes / k.least_gdram_bytes:.2f}" if k.least_gdram_bytes else "",
            f"{k.balance:.0%}",
            f"{k.estimated_us:,.1f}",
        )
    console().print(listing)


def _print_lines(report: Report) -> None:
    numbers = ("GDRAM read", "written", "copies", "bytes each", "vector calls", "elements", "busy")
    listing = table("kernel", "line", *numbers, numeric=numbers)
    total = sum(row.estimated_busy_ns for row in report.lines) or 1
    for row in report.lines:
        each = row.copied_bytes // max(row.copies, 1)
        counts = row.gdram_read, row.gdram_written, row.copies, each, row.vector_calls
        cells = (f"{number:,}" if number else "" for number in (*counts, row.vector_elements))
        share = f"{row.estimated_busy_ns / total:.0%}"
        listing.add_row(row.kernel, place(row.file, row.line), *cells, share)
    console().print(listing)
