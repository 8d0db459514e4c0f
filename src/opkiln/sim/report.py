"""What a simulated run has to say: findings and counters, by source line."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opkiln.core.errors import OpkilnError
from opkiln.sim.lines import Line, source_lines

_NOWHERE = Line("", 0)
_TOTALS = ("requests", "bytes", "sectors", "bank_conflicts")


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: str  # "error" or "warning"
    file: str
    line: int
    message: str
    hint: str

    def __str__(self) -> str:
        where = f"{self.file}:{self.line}: " if self.file else ""
        hint = f"\n  hint: {self.hint}" if self.hint else ""
        return f"{where}{self.severity}: {self.kind}: {self.message}{hint}"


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
    sectors: int  # of 32 bytes, summed over requests
    bank_conflicts: int  # passes beyond the fewest that the width needs


@dataclass(frozen=True)
class Report:
    findings: tuple[Finding, ...] = ()
    traffic: tuple[Traffic, ...] = ()

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")


class KernelFault(OpkilnError):
    """A kernel did something in a simulator that is an error."""


def read_report(text: str, image: bytes) -> Report:
    """`text` is what native/report.h wrote while the program or library `image` ran."""
    # A program that is killed may leave half a line.
    records = [json.loads(row) for row in text.split("\n")[:-1]]
    offsets = [at for record in records for at in (*record["frames"], record.get("other", 0))]
    lines = source_lines(image, offsets)
    for record in records:
        record["at"] = next((lines[at] for at in record["frames"] if at in lines), _NOWHERE)
        record["other"] = lines.get(record.get("other", 0), _NOWHERE)
    return Report(
        _findings([record for record in records if "kind" in record]),
        _traffic([record for record in records if "kind" not in record]),
    )


def _findings(records: list[dict[str, Any]]) -> tuple[Finding, ...]:
    """One for each kind and pair of lines, the gravest; and none that only follows from another."""
    errors = [record for record in records if record["severity"] == "error"]
    racing = {r[side] for r in errors if r["kind"] == "race" for side in ("at", "other")}
    findings: dict[object, Finding] = {}
    for record in errors + records:
        at, other, kind = record["at"], record["other"], record["kind"]
        if kind == "uninitialized" and at in racing - {_NOWHERE}:
            continue  # the write was not missing but late
        message = record["message"].replace("{other}", _spelled(other, at))
        finding = Finding(kind, record["severity"], at.file, at.number, message, record["hint"])
        findings.setdefault((kind, frozenset((at, other))), finding)
    return tuple(findings.values())


def _spelled(line: Line, seen_from: Line) -> str:
    if line == _NOWHERE:
        return "an unknown line"
    return f"line {line.number}" + (f" of {Path(line.file).name}" * (line.file != seen_from.file))


def _traffic(records: list[dict[str, Any]]) -> tuple[Traffic, ...]:
    totals: dict[tuple[Any, ...], Counter[str]] = {}
    for r in records:
        key = (r["kernel"], *r["at"], r["space"], r["access"], r["width"])
        totals.setdefault(key, Counter()).update({name: r[name] for name in _TOTALS})
    rows: list[Any] = [
        (*key, *(counts[name] for name in _TOTALS)) for key, counts in totals.items()
    ]
    return tuple(sorted(Traffic(*row) for row in rows))
