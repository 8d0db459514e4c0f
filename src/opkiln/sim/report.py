"""Read a simulated run's findings and counters, and attach them to source lines."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from opkiln.core.errors import OpkilnError
from opkiln.sim.cuda.effort import Effort, Geometry, Series, Spot, WarpAccess
from opkiln.sim.lines import Line, inlined_lines

_NOWHERE = Line("", 0)


class Counting(IntEnum):
    """How much the CUDA simulator counts. `Counting` in cuda/native/state.h describes each."""

    NONE = 0
    EVERY_BLOCK = 1
    CHECKED_BLOCKS = 2
    FOR_EVENTS = 3
    SURVEY = 4


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str  # "error" or "warning"
    file: str
    line: int
    message: str
    hint: str

    @property
    def identity(self) -> tuple[str, str, str, int]:
        """Findings that agree in this are told only once."""
        return self.kind, self.severity, self.file, self.line

    def __str__(self) -> str:
        line = f":{self.line}" if self.line else ""
        where = f"{self.file}{line}: " if self.file else ""
        hint = f"\n  hint: {self.hint}" if self.hint else ""
        return f"{where}{self.severity}: {self.kind}: {self.message}{hint}"


class EmptyLaunch(Finding):
    """A `bad-launch` whose only fault is that it has no blocks or no tasks."""


@dataclass(frozen=True, order=True)
class Traffic:
    """The accesses of one kind and width that one line of a kernel made."""

    kernel: str
    file: str
    line: int
    space: str  # "global" or "shared"
    access: str  # "load", "store" or "atomic"
    width: int  # bytes for each thread
    requests: int  # one for each warp and instruction
    bytes: int
    sectors: int  # Each request adds the 32-byte sectors that it touches.
    bank_conflicts: int  # passes beyond the fewest that the width needs


@dataclass(frozen=True)
class KernelCost:
    """The launches of a BANG C kernel from one line with one configuration, added up."""

    kernel: str
    file: str
    line: int
    launches: int
    tasks: int  # in each launch
    union: int  # A Union task spans this many clusters; a Block task has 0.
    nram_bytes: int
    gdram_bytes: int
    least_gdram_bytes: int  # This much would move if no launch moved a byte twice.
    balance: float  # the share of the device's cores and time that had work
    estimated_us: float

    @property
    def task_type(self) -> str:
        return f"Union{self.union}" if self.union else "Block"


@dataclass(frozen=True, order=True)
class LineCost:
    """What one line of a BANG C kernel did, over all tasks."""

    kernel: str
    file: str
    line: int
    gdram_read: int
    gdram_written: int
    gdram_repeated: int  # The launch had already moved this many of those bytes.
    copies: int
    copied_bytes: int
    pieces: int  # contiguous runs in those copies
    vector_calls: int
    vector_elements: int
    scalar_gdram_accesses: int
    estimated_busy_ns: int


@dataclass(frozen=True, order=True)
class Sample:
    """The launches of a CUDA kernel that were checked only in part, added up."""

    kernel: str
    launches: int
    blocks: int
    checked_blocks: int

    def __str__(self) -> str:
        launches = "a long launch" if self.launches == 1 else f"{self.launches:,} long launches"
        share = f"{self.checked_blocks:,} of the {self.blocks:,} blocks"
        return f"{share} were checked in {launches} of {self.kernel}"


class Site(NamedTuple):
    """A row of `traffic` or `lines`, before those that share a line are added up."""

    path: tuple[Line, ...]  # its line, and then the calls that led there from the kernel
    counts: Any


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...] = ()
    traffic: tuple[Traffic, ...] = ()  # Only CUDA has these.
    kernels: tuple[KernelCost, ...] = ()  # Only BANG C has these and `lines`.
    lines: tuple[LineCost, ...] = ()
    sites: tuple[Site, ...] = ()
    samples: tuple[Sample, ...] = ()
    image: bytes = field(default=b"", repr=False, compare=False)  # what ran, if its lines were read
    measured_us: float | None = None  # CNRT's notifiers give this, where a plan ran through CNRT.
    series: tuple[Series, ...] = ()  # Only CUDA has these.
    reads_events: bool = False  # The program asked for the time between two events.

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")


def joined(reports: Sequence[Report]) -> Report:
    names = [each.name for each in fields(Report) if each.default == ()]
    rows: Any = {name: tuple(row for r in reports for row in getattr(r, name)) for name in names}
    return Report(**rows, image=reports[-1].image if reports else b"")


class KernelFault(OpkilnError):
    """A kernel did something in a simulator that is an error."""


def read_report(text: str, image: bytes) -> Report:
    """Parse what native/report.h wrote while the program or library `image` ran."""
    # A program that is killed may leave half a line.
    records = [json.loads(row) for row in text.split("\n")[:-1]]
    offsets = [at for record in records for at in (*record["frames"], record.get("other", 0))]
    paths = inlined_lines(image, offsets)
    lines = {offset: path[0] for offset, path in paths.items()}
    for record in records:
        record["at"] = next((lines[at] for at in record["frames"] if at in lines), _NOWHERE)
        record["file"], record["line"] = record["at"]
        record["other"] = lines.get(record.get("other", 0), _NOWHERE)
    kernels = (record for record in records if record.get("record") == "kernel")
    return Report(
        _findings([record for record in records if "kind" in record]),
        _totals(Traffic, 6, [record for record in records if "space" in record]),
        tuple(KernelCost(*(r[each.name] for each in fields(KernelCost))) for r in kernels),
        _totals(LineCost, 3, [record for record in records if record.get("record") == "work"]),
        tuple(
            Site(paths.get(record["frames"][0], (record["at"],)), *_totals(kind, keys, [record]))
            for record in records
            for kind, keys, mark in ((Traffic, 6, "space"), (LineCost, 3, "copies"))
            if mark in record
        ),
        _samples([record for record in records if record.get("record") == "sample"]),
        image,
        series=_series(records, paths),
        reads_events=any(record.get("record") == "timer" for record in records),
    )


def _series(
    records: list[dict[str, Any]], paths: dict[int, tuple[Line, ...]]
) -> tuple[Series, ...]:
    """Each series is followed by its spots."""
    groups: list[tuple[dict[str, Any], list[Spot]]] = []
    for r in records:
        if r.get("record") == "series":
            groups.append((r, []))
        elif r.get("record") == "spot":
            warp = None
            if "lanes" in r:
                kind = r["space"], r["access"], r["width"]
                warp = WarpAccess(*kind, r["variable"], tuple(r["lanes"]))
            groups[-1][1].append(
                Spot(paths.get(r["frames"][0], (_NOWHERE,)), Effort(*r["effort"]), warp)
            )
    return tuple(
        Series(
            **{name: r[name] for name in ("kernel", "at", "launches", "threads", "shared_bytes")},
            geometry=Geometry(*r["geometry"]),
            effort=Effort(*r["effort"]),
            spots=tuple(spots),
        )
        for r, spots in groups
    )


def _findings(records: list[dict[str, Any]]) -> tuple[Finding, ...]:
    """Return the gravest finding for each kind and pair of lines.

    A read of uninitialized memory is left out if a race on the same line explains it.
    """
    errors = [record for record in records if record["severity"] == "error"]
    racing = {r[side] for r in errors if r["kind"] == "race" for side in ("at", "other")}
    findings: dict[object, Finding] = {}
    for record in errors + records:
        at, other, kind = record["at"], record["other"], record["kind"]
        if kind == "uninitialized" and at in racing - {_NOWHERE}:
            continue  # The write was not missing, but late.
        message = record["message"].replace("{other}", _spelled(other, at))
        make = EmptyLaunch if record["empty_launch"] else Finding
        finding = make(kind, record["severity"], at.file, at.number, message, record["hint"])
        findings.setdefault((kind, frozenset((at, other))), finding)
    return tuple(findings.values())


def _samples(records: list[dict[str, Any]]) -> tuple[Sample, ...]:
    return _totals(Sample, 1, [{**record, "launches": 1} for record in records])


def _spelled(line: Line, seen_from: Line) -> str:
    if line == _NOWHERE:
        return "an unknown line"
    file = "" if line.file == seen_from.file else f" of {Path(line.file).name}"
    return f"line {line.number}{file}"


def _totals(kind: Any, num_keys: int, records: list[dict[str, Any]]) -> tuple[Any, ...]:
    """Make rows of class `kind`, adding up records that agree in the first `num_keys` fields."""
    names = [each.name for each in fields(kind)]
    totals: dict[tuple[Any, ...], Counter[str]] = {}
    for record in records:
        counts = totals.setdefault(tuple(record[name] for name in names[:num_keys]), Counter())
        counts.update({name: record[name] for name in names[num_keys:]})
    return tuple(sorted(kind(*key, **counts) for key, counts in totals.items()))
