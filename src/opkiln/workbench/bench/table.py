"""Print the tables of `opkiln bench`."""

from collections.abc import Callable

from rich.table import Table

from opkiln.workbench.bench.records import Entry, Role, Row
from opkiln.workbench.support.printing import console, table
from opkiln.workbench.support.workloads import title

# A column is shown if any entry has a value for it.
_COLUMNS: dict[str, Callable[[Entry], object]] = {
    "us": lambda e: e.median_us and f"{e.median_us:.1f}",
    "spread": lambda e: e.spread is not None and f"{e.spread:.1%}",
    "vs peer": lambda e: e.speedup and f"{e.speedup:.2f}x",
    "of limit": lambda e: e.share_of_limit is not None and f"{e.share_of_limit:.0%}",
    "host us": lambda e: e.host_us and f"{e.host_us:.1f}",
    "tasks": lambda e: e.tasks,
    "NRAM": lambda e: e.nram_bytes and f"{e.nram_bytes:,}",
    "GDRAM bytes": lambda e: e.gdram_bytes and f"{e.gdram_bytes:,}",
    "x minimum": lambda e: e.times_least_bytes and f"{e.times_least_bytes:.2f}",
    "estimated us": lambda e: e.estimated_us and f"{e.estimated_us:,.1f}",
    "lines": lambda e: e.kernel_lines,
}
_MEANINGS = {
    "spread": "half the quartiles' range.",
    "vs peer": "the best peer's time over this one.",
    "of limit": "the time of PyTorch's copy or matmul for as much work, over this one.",
    "host us": "what a call costs the calling thread.",
    "x minimum": "GDRAM bytes over the operator's least, which is each tensor once.",
    "estimated us": "from a model with assumed constants. It is no measurement.",
    "lines": "of code in the kernel's files, without comments and shared headers.",
}


def workload_name(row: Row) -> str:
    return title(row.op, row.dtype, row.shape, row.note, row.backward)


def entry_name(entry: Entry, with_backend: bool = True) -> str:
    words: list[str | None] = [entry.name]
    if entry.role is Role.OURS:
        words += [entry.backend if with_backend else None, entry.variant]
    words += ["(tuned)" if entry.tuned else None, "*" if entry.default else None]
    return " ".join(filter(None, words))


def rendered(rows: list[Row], device: str) -> str:
    out = console()
    with out.capture() as captured:
        report, lines = _table(rows, device)
        out.print(report)
        out.print("\n".join(lines), soft_wrap=True, end="")
    return captured.get()


def _table(rows: list[Row], device: str) -> tuple[Table, list[str]]:
    """Return the table, and the lines of the legend and the notes that go below it."""
    entries = [entry for row in rows for entry in row.entries]
    compares = len({entry.backend for entry in entries} - {None}) > 1
    shown = [name for name, cell in _COLUMNS.items() if any(map(cell, entries))] or ["us"]
    shown = [name for name in shown if name != "lines" or compares]
    report = table("workload", "kernel", *shown, numeric=shown, title=device)
    notes = []
    for row in rows:
        for position, entry in enumerate(row.entries):
            cells = [str(_COLUMNS[name](entry) or "") for name in shown]
            if entry.status != "ok" or (entry.simulated and not entry.estimated_us):
                cells = [
                    {"ok": "right", "skipped": "skipped"}.get(entry.status, entry.status.upper())
                ]
            first, name = "" if position else workload_name(row), entry_name(entry, compares)
            report.add_row(first, name, *cells, style="bold" if entry.default else None)
            reason = entry.message.strip().split("\n")[0] if entry.role.is_peer else entry.message
            if entry.tuned:
                reason += "ran with the saved " + ", ".join(
                    f"{k}={v}" for k, v in entry.tuned.items()
                )
            if reason:
                notes.append(f"{workload_name(row)}, {name}: {reason}")
    legend = ["Each kernel was verified against float64 first. * is the default."]
    if "us" in shown:
        kinds = {"cpu": "wall time, warm caches", "bang": "time between notifiers"}
        legend.append(f"us: the median {kinds.get(rows[0].backend, 'device time, cold L2')}.")
    legend += [f"{name}: {_MEANINGS[name]}" for name in shown if name in _MEANINGS]
    if any(entry.role is Role.SMALL_PAGES for entry in entries):
        legend.append("small pages: the same kernel, without the huge pages opkiln asks for.")
    if any(entry.simulated and not entry.estimated_us for entry in entries):
        legend.append("right: with no GPU it ran in a simulator, which is never timed.")
    return report, legend + notes
