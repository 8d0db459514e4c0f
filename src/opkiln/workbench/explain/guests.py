"""Explain a user's own version of an operator."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from opkiln.backends.checking import checking
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.core.tensors import Shape
from opkiln.sim.cuda.effort import Series
from opkiln.sim.cuda.journal import read_journal
from opkiln.sim.report import KernelFault, Report, joined
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.explain.advice import Explanation
from opkiln.workbench.explain.analysis import explain_source, explain_triton
from opkiln.workbench.measure import limits
from opkiln.workbench.process.worker import Worker
from opkiln.workbench.support import selection
from opkiln.workbench.support.cards import simulating
from opkiln.workbench.support.workloads import cut_to_fit, label_of, usual_among
from opkiln.workbench.user_code.gpu import simulated_gpu
from opkiln.workbench.user_code.guests import attach
from opkiln.workbench.user_code.guests.setup import operator_for, workloads_for
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch


def explain_guest(
    name: str, what: str, shape: str | None, seconds: float, arch: int | None
) -> Explanation:
    """Explain a guest in a child process, so that its crash or its endless loop is reported."""
    shapes = [selection.shape_named(shape)] if shape else []
    with scratch_folder() as folder, Worker({"OPKILN_SIM_JOURNAL": str(folder / "log")}) as worker:
        return worker.ask(seconds, _explain_here, name, what, shapes, folder / "log", arch)


def _explain_here(
    name: str, what: str, shapes: Sequence[Shape], journal: Path, arch: int | None
) -> Explanation:
    """Explain a guest. `journal` is the file to which the environment sends the simulator's log."""
    op = operator_for(name, [what])
    with simulating(arch), checking(count=True):
        guest = attach.attach(op, what, torch.device("cpu"))
    gpu = simulated_gpu() if guest.language == "triton" else None
    if guest.program is None and gpu is None:
        raise OpkilnError(
            f"explain counts the kernels of a .cu, .mlu or Triton file, and {what} is none of those"
        )
    usual = usual_among(
        workloads_for(op, [replace(guest, simulated=False)], "cuda", shapes, (), False)
    )
    workload = usual if shapes else cut_to_fit(usual)
    arguments = workload.arguments(Samples.seeded(workload.dtype), workload.shape)
    explanation = Explanation(guest.name, label_of(workload))
    expected = oracle.expected_outputs(op, arguments)
    launched: list[Series] = []
    with checking(count=True) as reports:
        try:
            if gpu:
                guest.function(*arguments)  # The first call may try many configurations.
                gpu.on_series = launched.append
            explanation.problem = first_mismatch(as_tuple(guest.function(*arguments)), expected)
        except KernelFault as fault:
            explanation.problem = str(fault)
    explanation.report = report = joined(reports)
    if explanation.problem:
        return explanation
    explanation.findings += report.findings
    least = limits.cost(op, arguments, expected, backward=False)
    if guest.program is None:
        explanation.report = Report(series=tuple(launched))
        return explain_triton(explanation, arch, op, least)
    events = read_journal(journal.read_text("utf-8") if journal.exists() else "", report.image)
    growth = torch.Size(usual.shape).numel() / torch.Size(workload.shape).numel()
    return explain_source(explanation, guest.program, events, op, least, growth)
