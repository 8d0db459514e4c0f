"""Write the page of `opkiln bench --html`."""

import datetime
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from opkiln.workbench.bench.baseline import Change
from opkiln.workbench.bench.charts import Chart, Point, Series
from opkiln.workbench.bench.records import Entry, Role, Row
from opkiln.workbench.bench.table import entry_name, workload_name
from opkiln.workbench.support import pages
from opkiln.workbench.support.workloads import title

_COLOURS = {"cuda": 0, "cpu": 0, "bang": 0, "triton": 1}


class Bar(NamedTuple):
    name: str
    kind: str  # a class of the style sheet
    length: float  # its speed, as a share of the fastest's
    text: str


def write(
    path: Path,
    rows: Sequence[Row],
    devices: Mapping[str, str],
    versions: Mapping[str, str],
    changes: Sequence[Change] = (),
) -> None:
    sections = []
    for device in dict.fromkeys(devices.values()):
        own = [row for row in rows if devices[row.backend] == device]
        sections.append(
            {
                "device": device,
                "backend": own[0].backend,
                "rooflines": list(_rooflines(own)),
                "sweeps": list(_sweeps(own)),
                "rivals": [(workload_name(row), _bars(_rivals(row))) for row in own],
                "ladders": [(workload_name(r), _bars(rungs)) for r in own if (rungs := _ladder(r))],
            }
        )
    today = datetime.date.today()
    pages.write(
        path, "bench/page.html", sections=sections, versions=versions, changes=changes, date=today
    )


def _time(entry: Entry) -> float:
    return entry.median_us or entry.estimated_us or 0.0


def _rivals(row: Row) -> list[Entry]:
    """Return a row's entries without those of our variants that are not the default."""
    return [entry for entry in row.entries if entry.default or entry.role is not Role.OURS]


def _ladder(row: Row) -> list[Entry]:
    """Return our variants, slowest first, or nothing if only the defaults were timed."""
    rungs = [e for e in row.entries if e.role is Role.OURS and e.status != "skipped"]
    return sorted(rungs, key=_time, reverse=True) if any(not e.default for e in rungs) else []


def _bars(entries: Sequence[Entry]) -> list[Bar]:
    best = min(filter(None, map(_time, entries)), default=0.0)
    bars = []
    for entry in entries:
        kind = "peer" if entry.role.is_peer else "c2"
        if entry.backend and entry.role is Role.OURS:
            kind = f"c{_COLOURS[entry.backend]}"
        if entry.median_us:
            text = f"{entry.median_us:,.1f} µs, {entry.share_of_limit or 0:.0%}"
        elif entry.estimated_us:
            text = f"{entry.estimated_us:,.1f} µs, estimated"
        else:
            text = "right, not timed" if entry.status == "ok" else entry.status
        length = best / _time(entry) if _time(entry) else 0.0
        bars.append(Bar(entry_name(entry), kind, length, text))
    return bars


def _rival_name(entry: Entry) -> str:
    return f"opkiln {entry.backend}" if entry.default else entry.name


def _rooflines(rows: Sequence[Row]) -> Iterator[Chart]:
    """Yield a roofline chart for each peak flop rate, of the workloads that do arithmetic."""
    rows = [row for row in rows if row.flops and row.bytes and row.flops_per_second]
    for peak in sorted({row.flops_per_second or 0.0 for row in rows}):
        own = [row for row in rows if row.flops_per_second == peak]
        bandwidth = max(own, key=lambda row: row.bytes).bytes_per_second or 1.0
        points: dict[str, list[Point]] = {}
        for row in own:
            for entry in (each for each in _rivals(row) if each.median_us):
                rate = row.flops / _time(entry) / 1e3
                point = Point(row.flops / row.bytes, rate, workload_name(row))
                points.setdefault(_rival_name(entry), []).append(point)
        ridge, intensities = peak / bandwidth, [row.flops / row.bytes for row in own]
        corners = min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2
        roof = [Point(x, min(x * bandwidth, peak) / 1e9) for x in corners]
        series = [Series(name, each, is_joined=False) for name, each in points.items()]
        heading = f"{bandwidth / 1e9:,.0f} GB/s and {peak / 1e9:,.0f} GFLOP/s"
        limit = Series("limit", roof, is_limit=True)
        yield Chart.of(heading, "flops for each byte", "GFLOP/s", [*series, limit])


def _sweeps(rows: Sequence[Row]) -> Iterator[Chart]:
    """Yield a chart of speed against size for each workload that ran at several sizes."""
    groups: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: row.bytes):
        groups.setdefault(title(row.op, row.dtype, (), row.note, row.backward), []).append(row)
    for heading, group in sorted(groups.items()):
        points: dict[str, list[Point]] = {}
        for row in (row for row in group if row.bytes):
            for entry in filter(_time, _rivals(row)):
                point = Point(row.bytes, row.bytes / _time(entry) / 1e3, workload_name(row))
                points.setdefault(_rival_name(entry), []).append(point)
        if any(len(each) > 1 for each in points.values()):
            series = [Series(*each) for each in points.items()]
            yield Chart.of(heading, "bytes moved", "GB/s", series)
