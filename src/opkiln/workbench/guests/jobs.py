"""Check, time and explain guests. The commands run each of these in a child process."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opkiln.backends.checking import checking
from opkiln.core.contract import Operator, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.core.tensors import Shape
from opkiln.sim.cuda.journal import read_journal
from opkiln.sim.report import KernelFault, joined
from opkiln.workbench import bench, check, oracle, selection
from opkiln.workbench.bench import Entry, Rival, Row
from opkiln.workbench.explain import subjects
from opkiln.workbench.explain.advice import Explanation
from opkiln.workbench.guests import attach
from opkiln.workbench.guests.guest import Guest
from opkiln.workbench.loading import python

What = str | Callable[..., Any]


def operator_for(name: str, guests: Sequence[What]) -> Operator:
    """A folder of PHI kernels may bring the contract of an operator that we do not have."""
    for what in guests:
        first = attach.parse(what)[0][0] if isinstance(what, str) else Path()
        if isinstance(what, str) and (contract := first / "contract.py").is_file():
            _declare(contract.resolve())
    return selection.operators_named([name])[0]


@functools.cache
def _declare(contract: Path) -> None:
    python.import_file(contract)


def device_for(guests: Sequence[What], simulate: bool) -> torch.device:
    """The GPU if there is one, unless a guest cannot use it."""
    files = [attach.parse(what)[0] for what in guests if isinstance(what, str)]
    on_cpu = any(attach.is_phi(paths) or paths[0].suffix.lower() == ".mlu" for paths in files)
    return selection.device_for("cuda", simulate or on_cpu)


def checked(
    name: str, what: What, dtypes: Sequence[torch.dtype], simulate: bool
) -> list[dict[str, Any]]:
    op, device = operator_for(name, [what]), device_for([what], simulate)
    guest = attach.attach(op, what, device)
    chosen = [dtype for dtype in dtypes or guest.dtypes if dtype in op.dtypes]
    subjects = [check.Subject(op, guest.language, guest.name, d, device, guest) for d in chosen]
    verdicts = list(check.check(subjects, workers=1))
    if not any(verdict.passed or verdict.failures for verdict in verdicts):
        reason = verdicts[0].skip_reason if verdicts else f"{op.base} takes none of these dtypes"
        raise OpkilnError(f"no case of {op.base} suits {guest.name}: {reason}")
    return [verdict.record() for verdict in verdicts]


def workloads_for(
    op: Operator, guests: Sequence[Guest], backend: str, shapes: Sequence[Shape], *choice: Any
) -> list[Workload]:
    """With no shapes, those that are like the first. A simulator gets them cut to fit."""
    dtypes, backward = choice
    device = "cuda" if backend == "triton" else backend
    found = [each for each in op.workloads if each.device == device] or list(op.workloads)
    first = found[0]
    alike = [each for each in found if each.arguments is first.arguments and not each.backward]
    chosen = [replace(first, shape=shape) for shape in shapes] or alike
    if not shapes and any(guest.simulated for guest in guests):
        chosen = list(map(subjects.cut_to_fit, chosen))
    wanted = [dtype for dtype in dtypes or guests[0].dtypes[:1] if dtype in op.dtypes]
    return list(
        dict.fromkeys(replace(w, dtype=d, backward=backward) for w in chosen for d in wanted)
    )


class Comparison:
    """One table of guests beside our backends and the peers."""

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
                Entry(g.name, "", kernel_lines=g.lines, simulated=g.simulated, backend=g.language),
                g.function,
            )
            for g in self.guests
        ]
        if any(guest.language == "phi" for guest in self.guests):
            from opkiln.workbench.guests import phi

            rivals += [Rival(Entry("Paddle"), own) for own in phi.paddles_own(self.op)]
        workload = self.workloads[at]
        ours = [
            backend for backend in self.backends if check.takes(self.op, backend, workload.dtype)
        ]
        row = bench.bench(self.op, workload, ours, self.device, all_variants, compiled, rivals)
        return replace(row, backend=self.backends[0])


_comparisons: list[Comparison] = []


def compare(*arguments: Any) -> tuple[int, str]:
    """Returns the number of rows, and the backend whose device they run on."""
    _comparisons[:] = [comparison := Comparison(*arguments)]
    return len(comparison.workloads), comparison.backends[0]


def row(*arguments: Any) -> Row:
    return _comparisons[0].row(*arguments)


def explained(name: str, what: str, shapes: Sequence[Shape], journal: Path) -> Explanation:
    """`journal` is where the environment has told the simulator to write."""
    op = operator_for(name, [what])
    guest = attach.attach(op, what, torch.device("cpu"))
    if guest.program is None:
        raise OpkilnError("explain reads the simulators' counts, which only CUDA and BANG C have")
    usual = max(
        workloads_for(op, [replace(guest, simulated=False)], "cuda", shapes, (), False),
        key=lambda w: w.shape != (16,),
    )
    workload = usual if shapes else subjects.cut_to_fit(usual)
    arguments = workload.arguments(Samples.seeded(workload.dtype), workload.shape)
    explanation, expected = (
        Explanation(guest.name, subjects.label_of(workload)),
        oracle.expected_outputs(op, arguments),
    )
    with checking(count=True) as reports:
        try:
            explanation.problem = check.first_mismatch(
                as_tuple(guest.function(*arguments)), expected
            )
        except KernelFault as fault:
            explanation.problem = str(fault)
    explanation.report = report = joined(reports)
    if explanation.problem:
        return explanation
    explanation.findings += report.findings
    events = read_journal(journal.read_text("utf-8") if journal.exists() else "", report.image)
    least = bench.cost(op, arguments, expected, backward=False)
    call_bytes = least[0] * torch.Size(usual.shape).numel() / torch.Size(workload.shape).numel()
    return subjects.explain_source(explanation, guest.program, events, op, least, call_bytes)
