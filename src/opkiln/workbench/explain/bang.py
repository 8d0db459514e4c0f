"""Advise on BANG C kernels, from the simulator's counts and estimates."""

from collections.abc import Iterator

from opkiln.sim.lines import Line
from opkiln.sim.report import LineCost, Report
from opkiln.workbench.explain.advice import WORTH_TELLING, Advice

# A copy is slow below this many bytes a nanosecond, a fifth of what a core reaches in long copies.
_SLOW_COPY = 12
_SHORT_VECTOR = 512  # A vector call on fewer elements than this is short.


def advise(report: Report, least_bytes: int | None) -> list[Advice]:
    """Return advice on lines and on launches.

    A helper function's counts go to the kernel's line that calls it, since that line is what stands
    for one pass over the data.
    """
    by_call: dict[Line, list[LineCost]] = {}
    for path, counts in report.sites:
        by_call.setdefault(path[-1], []).append(counts)
    found = [
        each for at, rows in by_call.items() for each in _of_line(at, rows, report, least_bytes)
    ]
    total = sum(kernel.estimated_us for kernel in report.kernels)
    for k in report.kernels:
        if k.balance < 0.6 and k.estimated_us > 10 * k.launches:
            message = f"{k.kernel}: with {k.tasks} {k.task_type} task(s), the cores have work for "
            message += f"only {k.balance:.0%} of the time"
            hint = "launch a task for each core, and give all of them equal shares"
            cost = (1 - k.balance) * k.estimated_us / total
            at = k.file, k.line
            found.append(Advice("occupancy", "warning", *at, message, hint, cost, kernel=k.kernel))
    return [each for each in found if each.likely_cost >= WORTH_TELLING]


def _of_line(at: Line, rows: list[LineCost], report: Report, least: int | None) -> Iterator[Advice]:
    def total(name: str) -> int:
        return sum(getattr(row, name) for row in rows)

    def advice(kind: str, message: str, hint: str, cost: float) -> Advice:
        kernel = rows[0].kernel
        return Advice(kind, "warning", *at, f"{kernel}: {message}", hint, cost, kernel=kernel)

    moved = sum(kernel.gdram_bytes for kernel in report.kernels)
    least = least or sum(kernel.least_gdram_bytes for kernel in report.kernels)
    share = total("estimated_busy_ns") / max(1, sum(row.estimated_busy_ns for row in report.lines))
    if repeated := total("gdram_repeated"):
        yield advice(
            "redundant-traffic",
            f"this pass moves {repeated:,} bytes again; "
            f"in all, the kernels move {moved / least:.2f} times the least",
            "keep what fits in NRAM from pass to pass, or merge passes, as an online softmax does",
            repeated / moved,
        )
    if scalars := total("scalar_gdram_accesses"):
        message = f"{scalars:,} scalar accesses each wait for GDRAM"
        yield advice("narrow-access", message, "copy a tile to NRAM, and use vector calls", share)
    of_gdram = [row for row in rows if row.copies and row.gdram_read + row.gdram_written]
    copies, copied = sum(row.copies for row in of_gdram), sum(row.copied_bytes for row in of_gdram)
    if copies > 480 and sum(row.estimated_busy_ns for row in of_gdram) * _SLOW_COPY > copied:
        pieces = sum(row.pieces for row in of_gdram)
        message = f"{copies:,} copies move {copied // copies} bytes each"
        if pieces > copies:
            message += f", in pieces of {copied // pieces}"
        yield advice("narrow-access", message, "use larger tiles, or several rows in one", share)
    if (calls := total("vector_calls")) > 4800 and total("vector_elements") < _SHORT_VECTOR * calls:
        message = f"{calls:,} vector calls take {total('vector_elements') // calls} elements each"
        yield advice("narrow-access", message, "work on many rows in one call", share)
