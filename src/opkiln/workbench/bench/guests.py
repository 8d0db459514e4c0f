"""Time users' own functions beside ours. For files, these functions run in a child process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from opkiln.core.errors import OpkilnError
from opkiln.workbench.bench import runner
from opkiln.workbench.bench.records import Entry, Role, Row
from opkiln.workbench.bench.runner import Rival
from opkiln.workbench.support import selection
from opkiln.workbench.support.workloads import takes
from opkiln.workbench.user_code.guests import attach
from opkiln.workbench.user_code.guests.setup import What, device_for, operator_for, workloads_for


class Comparison:
    """One table of guests beside our backends and the peers, which is measured row by row."""

    def __init__(
        self, name: str, guests: Sequence[What], backends: Sequence[str], *choice: Any
    ) -> None:
        self.op, self.device = operator_for(name, guests), device_for(guests, False)
        self.guests = [attach.attach(self.op, what, self.device) for what in guests]
        is_bang = any(guest.language == "bang" for guest in self.guests)
        self.backends = list(backends) or ["bang" if is_bang else self.device.type]
        if any(selection.hardware_for(backend) != self.device for backend in self.backends):
            raise OpkilnError(f"these functions run on {self.device}, and some backend does not")
        self.workloads = workloads_for(self.op, self.guests, self.backends[0], *choice)
        if not self.workloads:
            raise OpkilnError(f"{self.op.base} takes none of these dtypes")

    def row(self, at: int, all_variants: bool, compiled: bool) -> Row:
        rivals = [
            Rival(
                Entry(
                    g.name,
                    Role.GUEST,
                    "",
                    kernel_lines=g.lines,
                    simulated=g.simulated,
                    backend=g.language,
                ),
                g.function,
            )
            for g in self.guests
        ]
        if any(guest.language == "phi" for guest in self.guests):
            from opkiln.workbench.user_code.guests import phi

            rivals += [Rival(Entry("Paddle", Role.PEER), own) for own in phi.paddles_own(self.op)]
        workload = self.workloads[at]
        ours = [backend for backend in self.backends if takes(self.op, backend, workload.dtype)]
        row = runner.bench(self.op, workload, ours, self.device, all_variants, compiled, rivals)
        return replace(row, backend=self.backends[0])


_comparisons: list[Comparison] = []


def compare(*arguments: Any) -> tuple[int, str]:
    """Start a `Comparison`. Return its number of rows, and the backend whose device it uses."""
    _comparisons[:] = [comparison := Comparison(*arguments)]
    return len(comparison.workloads), comparison.backends[0]


def row(*arguments: Any) -> Row:
    """Measure one row of the comparison that was started last, so each has its own time limit."""
    return _comparisons[0].row(*arguments)
