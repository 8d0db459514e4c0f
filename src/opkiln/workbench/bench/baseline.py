"""Read what `opkiln bench --json` printed, and find what has changed since."""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from opkiln.core.errors import OpkilnError
from opkiln.core.text import read_text
from opkiln.workbench.bench.records import Entry, Role, Row
from opkiln.workbench.bench.table import entry_name, workload_name

_MOST_BYTES = 256 << 20
# From one process to the next, a CPU's times move much more than the quartiles within either.
_LEAST_CHANGE, _LEAST_CHANGE_ON_CPU = 1.05, 1.25


@dataclass(frozen=True)
class Saved:
    """An earlier run, and the names of the devices that it was measured on."""

    devices: set[str]
    rows: list[Row]


@dataclass(frozen=True)
class Change:
    workload: str
    kernel: str
    old_us: float
    new_us: float
    change: str  # "faster", "slower" or "same"


def read(path: Path) -> Saved:
    text = read_text(path, "JSON", _MOST_BYTES)
    try:
        document = json.loads(text)
        if document["schema"] != 1:
            raise OpkilnError(f"{path} has schema {document['schema']!r}, and this opkiln reads 1")
        devices = document["devices"].values() if "devices" in document else [document["device"]]
        return Saved(set(map(str, devices)), list(map(_row, document["results"])))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise OpkilnError(f"{path} is not the output of `opkiln bench --json`: {cause}") from None


def _row(record: dict[str, Any]) -> Row:
    row = _from(Row, record)
    row.shape = tuple(row.shape)
    row.entries = [_from(Entry, {**each, "role": _role(each)}) for each in record["entries"]]
    for entry in row.entries:
        entry.backend = entry.backend or (row.backend if entry.role is Role.OURS else None)
        if entry.median_us is not None and not min(_times(entry)) > 0:
            raise ValueError("a time is not positive")
        hash((workload_name(row), entry_name(entry), _kernel(entry)))  # A wrong type raises here.
    return row


def _role(entry: dict[str, Any]) -> Role:
    """Return an entry's role. A file of release 0.1.0 has none, and tells it by the name."""
    if "role" in entry:
        return Role(entry["role"])
    if entry.get("variant") is None:
        return Role.EAGER if entry["name"] == "PyTorch" else Role.PEER
    ours = {"opkiln": Role.OURS, "opkiln, small pages": Role.SMALL_PAGES}
    return ours.get(entry["name"], Role.GUEST)


def _from(kind: Any, record: dict[str, Any]) -> Any:
    return kind(**{each.name: record[each.name] for each in fields(kind) if each.name in record})


def _times(entry: Entry) -> Any:
    """Return the lower quartile, the median and the upper quartile; an estimate is all three."""
    if entry.median_us is None:
        return (entry.estimated_us,) * 3
    return entry.low_us, entry.median_us, entry.high_us


def _kernel(entry: Entry) -> tuple[Any, ...]:
    """Identify an entry across runs. The default is one kernel, whichever variant it is."""
    return entry.role, entry.name, entry.backend, entry.default or entry.variant


def changes(old: list[Row], new: list[Row]) -> list[Change]:
    """Compare each kernel that both runs timed, apart from the peers."""
    before = {(workload_name(row), _kernel(e)): _times(e) for row in old for e in row.entries}
    found = []
    for row in new:
        name, drift = workload_name(row), 1.0
        least = _LEAST_CHANGE_ON_CPU if row.backend == "cpu" else _LEAST_CHANGE
        pairs = [(e, before.get((name, _kernel(e)), [None] * 3), _times(e)) for e in row.entries]
        pairs = [(entry, then, now) for entry, then, now in pairs if then[1] and now[1]]
        for entry, then, now in pairs:
            drift = now[1] / then[1] if entry.role is Role.EAGER else drift
        found += [
            Change(name, entry_name(entry), then[1], now[1], _change(then, now, drift, least))
            for entry, then, now in pairs
            if not entry.role.is_peer
        ]
    return found


def _change(then: Any, now: Any, drift: float, least: float) -> str:
    """Return "slower", "faster" or "same".

    `drift` is the factor by which PyTorch's own time moved. A change of that much is the machine's.
    """
    ratio = now[1] / then[1]
    if now[0] > then[2] and ratio > least * max(drift, 1):
        return "slower"
    return "faster" if now[2] < then[0] and ratio < min(drift, 1) / least else "same"
