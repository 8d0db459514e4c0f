"""Write the page of `opkiln explain --html`."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from opkiln.core.errors import OpkilnError
from opkiln.sim.report import Finding, LineCost, Traffic
from opkiln.sim.staging import read_source
from opkiln.workbench.explain.advice import Explanation
from opkiln.workbench.explain.drawing import draw
from opkiln.workbench.support import pages


class Annotated(NamedTuple):
    text: str
    counters: list[str]
    findings: list[Finding]


def write(path: Path, explanation: Explanation, subject: Path | None) -> None:
    """Write a page that shows `subject`, and then every file that has a finding or a counter."""
    counters: dict[tuple[Path, int], list[str]] = defaultdict(list)
    findings: dict[tuple[Path, int], list[Finding]] = defaultdict(list)
    for finding in explanation.findings:
        findings[Path(finding.file).absolute(), finding.line].append(finding)
    for row in explanation.report.traffic:
        counters[Path(row.file).absolute(), row.line].append(_of_traffic(row))
    for cost in explanation.report.lines:
        counters[Path(cost.file).absolute(), cost.line] += _of_cost(cost)
    for loop in explanation.loops:
        counters[Path(loop.file).absolute(), loop.line].append(f"loop: about {loop.share:.0%}")
    paths = [subject.absolute()] if subject else []
    files = []
    for file in dict.fromkeys(paths + [file for file, _ in (*findings, *counters)]):
        with contextlib.suppress(OpkilnError):
            lines = enumerate(read_source(file).rstrip("\n").split("\n"), start=1)
            annotated = [Annotated(text, counters[file, n], findings[file, n]) for n, text in lines]
            files.append((file.name, annotated))
    pages.write(path, "explain/page.html", explanation=explanation, files=files, draw=draw)


def _of_traffic(row: Traffic) -> str:
    start = f"{row.space} {row.access}, {row.width} B wide: {row.bytes:,} B"
    if row.space == "global":
        return f"{start}, {row.sectors / row.requests:.1f} sectors a request"
    return f"{start}, {row.bank_conflicts:,} bank conflicts"


def _of_cost(cost: LineCost) -> list[str]:
    counts = {
        "B read from GDRAM": cost.gdram_read,
        "B written to GDRAM": cost.gdram_written,
        "copies": cost.copies,
        "vector calls": cost.vector_calls,
    }
    return [f"{count:,} {name}" for name, count in counts.items() if count]
