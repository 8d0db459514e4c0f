"""The simulated GPU's settings, and what has happened on it."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from opkiln.sim.cuda.cards import Card
from opkiln.sim.cuda.effort import Series
from opkiln.sim.lines import Line
from opkiln.sim.report import Finding, KernelFault

_UNSEEN_ON_A_GPU = ("race", "missing-sync", "uninitialized")


def every_program(grid: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    return ((x, y, z) for z in range(grid[2]) for y in range(grid[1]) for x in range(grid[0]))


@dataclass
class SimulatedGpu:
    card: Card
    check: bool
    seed: int
    is_hidden: bool = True
    goes_on: bool = False  # An error that would not stop a GPU is recorded, but not raised.
    tf32_lines: set[Line] = field(default_factory=set)  # There `tl.dot` rounds float32 to TF32.
    launches: Counter[str] = field(default_factory=Counter)  # of the user's kernels, by name
    findings: list[Finding] = field(default_factory=list)  # one for each kind and line
    notes: list[str] = field(default_factory=list)  # These say how the run differs from a GPU's.
    on_news: Callable[[Finding | str], None] = lambda _: None  # It hears of each addition to those.
    on_series: Callable[[Series], None] | None = None  # With it, Triton's launches are counted.
    file_name: Callable[[str], str] = str  # It may name a notebook's cell in place of its file.
    # This gives the programs of a Triton launch that are to run, as (x, y, z).
    programs: Callable[[Sequence[int]], Iterable[tuple[int, int, int]]] = every_program

    def found(self, findings: Iterable[Finding]) -> None:
        """Record the findings of one launch. If some are errors, raise `KernelFault`."""
        # Inside a test every error is raised, so that the test which met it is the one that fails.
        passes = (
            _UNSEEN_ON_A_GPU if self.goes_on and "PYTEST_CURRENT_TEST" not in os.environ else ()
        )
        errors = []
        for each in findings:
            # Debug information puts a folder before any name, even one such as <string>.
            finding = replace(each, file=self.file_name(re.sub(r".*/(?=<.*>$)", "", each.file)))
            errors += [str(finding)] * (finding.severity == "error" and finding.kind not in passes)
            if all(known.identity != finding.identity for known in self.findings):
                self.findings.append(finding)
                self.on_news(finding)
        if errors:
            raise KernelFault("\n".join(errors))

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
            self.on_news(text)
