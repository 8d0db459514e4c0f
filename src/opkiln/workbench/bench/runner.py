"""Verify a workload on our kernels and on the peers, then time whatever passed."""

import contextlib
import functools
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

import opkiln
from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.backends.cpu.runtime import HUGE_PAGES_FROM, small_pages
from opkiln.core import registry
from opkiln.core.call import Target
from opkiln.core.contract import Operator, Workload
from opkiln.core.dtypes import dtype_name, dtype_names
from opkiln.core.errors import CompileError, NoKernelError, OpkilnError
from opkiln.core.plan import Launch, Plan
from opkiln.core.samples import Samples
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.sources import code_lines
from opkiln.core.tuning import Hardware
from opkiln.dispatch.direct import allocating_with, infos
from opkiln.dispatch.planning import make_plan, recording
from opkiln.dispatch.routes import run
from opkiln.sim.report import KernelFault
from opkiln.workbench.bench.records import Entry, Role, Row
from opkiln.workbench.measure import limits, timing
from opkiln.workbench.measure.peers import library_peers, pytorch_peers
from opkiln.workbench.support import selection
from opkiln.workbench.support.workloads import workloads
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import Expected, first_mismatch
from opkiln.workbench.verify.guards import Guards

_ROUNDS_ON_AN_MLU = 7


class Rival(NamedTuple):
    """An implementation to verify and time, and the entry that gets its results."""

    entry: Entry
    function: Callable[..., Any]


def work(
    names: Sequence[str], backends: Sequence[str], *choice: Any
) -> list[tuple[Operator, Workload, list[str], torch.device]]:
    """Return the arguments of `bench` for each row. Backends that share a device share a row."""
    found: dict[tuple[Operator, Workload, torch.device], list[str]] = {}
    for group in selection.by_hardware(backends):
        for op in sorted(selection.operators_named(names), key=lambda op: op.name):
            for backend in group:
                for workload in workloads(op, backend, *choice):
                    key = (op, workload, selection.hardware_for(backend))
                    found.setdefault(key, []).append(backend)
    if not found:
        raise OpkilnError(
            "nothing to time: see `opkiln list` for each operator's dtypes and gradient"
        )
    return [(op, workload, able, device) for (op, workload, device), able in found.items()]


def bench(
    op: Operator,
    workload: Workload,
    backends: Sequence[str],
    device: torch.device,
    all_variants: bool = False,
    compiled: bool = False,
    guests: Sequence[Rival] = (),
) -> Row:
    """Verify and time one workload on some backends that share `device`, and on the peers.

    "bang" is always alone in a row. Without an MLU it gets the simulator's counts, not a time.
    """
    dtype = dtype_name(workload.dtype)
    kind = backends[0] if backends else device.type
    is_whole_step = workload.backward and op.gradient and op.gradient.is_timed_with_forward
    note = f"{workload.note} (with forward)".strip() if is_whole_step else workload.note
    row = Row(op.base, kind, workload.shape, dtype, note, workload.backward, [])
    if shortage := _memory_shortage(workload, device):
        row.entries.append(Entry("opkiln", Role.OURS, "", True, "skipped", shortage))
        return row
    arguments = workload.arguments(Samples.seeded(workload.dtype, device), workload.shape)
    if workload.backward and not oracle.is_differentiable(op, arguments):
        raise OpkilnError(f"{op.base}: {dtype_names([workload.dtype])} has no gradient")
    expected = oracle.expected_outputs(op, arguments)
    grads = oracle.incoming_gradients(expected) if workload.backward else []
    row.bytes, row.flops = limits.cost(op, arguments, expected, workload.backward)
    if workload.backward:
        expected = oracle.expected_gradients(op, arguments, grads)

    def job_of(function: Callable[..., Any]) -> timing.Job:
        if workload.backward:
            return oracle.timed_backward_of(op, function, arguments, grads)
        return functools.partial(function, *arguments)

    rivals = rivals_of(op, arguments, backends, device, all_variants, compiled)
    largest = max(e.value.numel() * e.dtype.itemsize for e in expected)
    if backends == ["cpu"] and largest >= HUGE_PAGES_FROM:
        entry, function = rivals[0]
        twin = replace(entry, name="opkiln, small pages", role=Role.SMALL_PAGES, default=False)
        rivals.insert(1, Rival(twin, function))
    rivals = [Rival(replace(entry), function) for entry, function in guests] + rivals
    row.entries = [entry for entry, _ in rivals]
    with contextlib.redirect_stdout(sys.stderr):
        passed = [
            (entry, job_of(function))
            for entry, function in rivals
            if _verify(entry, functools.partial(job_of, function), expected)
        ]
    del expected
    if kind == "bang":
        for entry, job in (each for each in passed if each[0].backend == "bang"):
            _count(entry, job, row.bytes, runtime_for("bang", device).target)
    elif passed := [(entry, job) for entry, job in passed if not entry.simulated]:
        bandwidth, flop_rate = limits.rates(op, workload.dtype, row.bytes, device)
        row.bytes_per_second, row.flops_per_second = bandwidth, flop_rate
        row.limit_us = max(row.bytes / bandwidth, row.flops / flop_rate) * 1e6
        _time(row, passed, device)
    return row


def rivals_of(
    op: Operator,
    arguments: Arguments,
    backends: Sequence[str],
    device: torch.device,
    all_variants: bool,
    compiled: bool,
) -> list[Rival]:
    """Return our implementations, and then the peers, of which BANG C has none."""
    ours = [r for each in backends for r in _ours(op, arguments, each, device, all_variants)]
    return ours if "bang" in backends else ours + _peers(op, device, compiled)


def _ours(
    op: Operator, arguments: Arguments, backend: str, device: torch.device, all_variants: bool
) -> list[Rival]:
    """Return our variants, the default first.

    They are called through the public function, so that its cost on the host is timed too.
    """
    tensors, scalars, options = op.signature.split(arguments)
    target = runtime_for(backend, device).target
    default = make_plan(op, target, infos(tensors), scalars, options).variant
    function = op.public or getattr(opkiln, op.base, functools.partial(_called, op))
    usual = function if backend == device.type else functools.partial(function, backend=backend)
    names = dict.fromkeys(variant.name for variant in registry.variants(op, backend))
    others = [name for name in names if all_variants and name != default]
    return [
        Rival(Entry("opkiln", Role.OURS, default, default=True, backend=backend), usual),
        *(
            Rival(
                Entry("opkiln", Role.OURS, name, backend=backend),
                functools.partial(usual, variant=name),
            )
            for name in others
        ),
    ]


def _peers(op: Operator, device: torch.device, compiled: bool) -> list[Rival]:
    eager, *others = (pytorch_peers(op, compiled) | library_peers(op, device)).items()
    return [
        Rival(Entry(eager[0], Role.EAGER), eager[1]),
        *(Rival(Entry(name, Role.PEER), function) for name, function in others),
    ]


def _called(
    op: Operator, *arguments: Any, backend: str | None = None, variant: str | None = None
) -> Any:
    return run(op, arguments, backend, variant)


def _count(entry: Entry, job: timing.Job, least_bytes: int, target: Target) -> None:
    """Fill in a BANG C entry: its counts, and an estimate or else a time from a real MLU."""
    with checking() as reports:
        job()
    if kernels := [kernel for report in reports for kernel in report.kernels]:
        entry.gdram_bytes = sum(kernel.gdram_bytes for kernel in kernels)
        entry.times_least_bytes = entry.gdram_bytes / max(least_bytes, 1)
        entry.nram_bytes = max(kernel.nram_bytes for kernel in kernels)
        entry.tasks = ", ".join(dict.fromkeys(f"{k.tasks} {k.task_type}" for k in kernels))
    if not isinstance(target, Hardware):
        entry.estimated_us = timing.simulated_microseconds(reports)
        return
    with checking() as reports:
        samples = []
        for _ in range(_ROUNDS_ON_AN_MLU):
            reports.clear()
            job()
            samples.append(timing.simulated_microseconds(reports))
    entry.median_us, entry.low_us, entry.high_us, _ = timing.Timing.of(samples)


def _verify(entry: Entry, make_job: Callable[[], timing.Job], expected: list[Expected]) -> bool:
    """Fill in the entry's status. A peer that raises is recorded; it must not end the run."""
    guards, is_ours = Guards(), entry.role in (Role.OURS, Role.SMALL_PAGES)
    try:
        with allocating_with(guards.allocator), recording() as planned:
            start = time.perf_counter()
            job = make_job()
            planned.clear()
            got = as_tuple(job())
            entry.first_call_ms = (time.perf_counter() - start) * 1e3
        plans = [each.plan for each in planned]
        entry.tuned = next((dict(plan.tuned) for plan in plans if plan.tuned), None)
        entry.kernel_lines = entry.kernel_lines or _lines_of(plans)
        if problem := guards.damage() or first_mismatch(got, expected, stepwise=not is_ours):
            entry.status, entry.message = "wrong", problem
    except NoKernelError as error:
        entry.status, entry.message = "skipped", str(error)
    except Exception as error:
        if is_ours and not isinstance(error, (CompileError, KernelFault)):
            raise
        entry.status, entry.message = "failed", f"{type(error).__name__}: {error}"
        if entry.role.is_peer and _gpu_is_lost():
            raise OpkilnError(
                f"{entry.name} faulted on the GPU, so this process can time nothing more; run "
                f"without it installed, or name other operators. It raised {entry.message}"
            ) from None
    return entry.status == "ok"


def _gpu_is_lost() -> bool:
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _lines_of(plans: Sequence[Plan]) -> int | None:
    steps = (step for plan in plans for step in plan.steps if isinstance(step, Launch))
    return code_lines({file for step in steps for file in step.source.files}) or None


def _time(row: Row, passed: list[tuple[Entry, timing.Job]], device: torch.device) -> None:
    jobs = [small_pages()(job) if e.role is Role.SMALL_PAGES else job for e, job in passed]
    timings = timing.measure(jobs, device)
    of_peers = [t.median for (e, _), t in zip(passed, timings, strict=True) if e.role.is_peer]
    for (entry, _), measured in zip(passed, timings, strict=True):
        entry.median_us, entry.low_us, entry.high_us, entry.host_us = measured
        entry.speedup = min(of_peers) / measured.median if of_peers else None
        entry.share_of_limit = (row.limit_us or 0) / measured.median


def _memory_shortage(workload: Workload, device: torch.device) -> str | None:
    per_element = workload.checking_bytes if workload.dtype.itemsize > 1 else 16
    needed = (workload.elements or math.prod)(workload.shape) * per_element
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed <= free:
        return None
    return f"verifying it needs about {needed >> 30} GiB of {free >> 30}; pass a smaller --shape"
