"""In the tuner's child process, find what can be tuned, and check and time each candidate."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.core.call import Target
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.core.tensors import Shape
from opkiln.core.tuning import Key, Parameters
from opkiln.dispatch.direct import allocating_with, forget_plans
from opkiln.dispatch.planning import Planned, recording, trying
from opkiln.dispatch.routes import run
from opkiln.workbench.measure import timing
from opkiln.workbench.measure.timing import simulated_microseconds
from opkiln.workbench.support import selection
from opkiln.workbench.support.workloads import title, workloads
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch
from opkiln.workbench.verify.guards import Guards


class Job(NamedTuple):
    """Names a workload in a form that can be pickled, which a `Workload` cannot.

    The workload is number `index_in_selection` of those that the other fields select.
    """

    op: str
    backend: str
    variant: str | None
    shapes: tuple[Shape, ...]
    dtypes: tuple[torch.dtype, ...]
    backward: bool
    index_in_selection: int


class Tunable(NamedTuple):
    key: Key
    target: Target
    space: Mapping[str, tuple[int, ...]]
    workload: str


@dataclass(frozen=True)
class Trial:
    parameters: dict[str, int]  # This is empty for the variant's own rule.
    status: str  # "ok", "rejected" (by a constraint), "wrong", "failed" or "timeout"
    microseconds: float | None = None
    message: str = ""


class _PreparedWorkload:
    """A workload's data and expected results, made once."""

    def __init__(self, job: Job) -> None:
        self.job, self.device = job, selection.hardware_for(job.backend)
        (op,) = (
            each
            for each in selection.operators_named([job.op.partition(".")[0]])
            if each.name == job.op
        )
        chosen = workloads(op, job.backend, job.shapes, job.dtypes, job.backward)
        self.op, self.workload = op, chosen[job.index_in_selection]
        samples = Samples.seeded(self.workload.dtype, self.device)
        self.arguments = self.workload.arguments(samples, self.workload.shape)
        self.expected = oracle.expected_outputs(op, self.arguments)
        if self.workload.backward:
            self.grads = oracle.incoming_gradients(self.expected)
            self.expected = oracle.expected_gradients(op, self.arguments, self.grads)
        self.results: dict[tuple[Key, str], Trial] = {}
        ready = self.ready()
        forget_plans()
        with recording() as planned:
            ready()
        self.planned: dict[Key, Planned] = {
            Key.of(each.op, each.variant, each.call): each for each in planned if each.variant.space
        }

    def ready(self) -> timing.Job:
        def ours(*arguments: Any) -> Any:
            return run(self.op, arguments, self.job.backend, self.job.variant)

        if self.workload.backward:
            return oracle.timed_backward_of(self.op, ours, self.arguments, self.grads)
        return functools.partial(ours, *self.arguments)


_prepared_for = functools.lru_cache(maxsize=1)(_PreparedWorkload)


def tunables(job: Job) -> list[Tunable]:
    prepared = _prepared_for(job)
    workload, target = prepared.workload, runtime_for(job.backend, prepared.device).target
    dtype = dtype_name(workload.dtype)
    label = title(job.op, dtype, workload.shape, workload.note, workload.backward)
    return [
        Tunable(key, target, each.variant.space, label) for key, each in prepared.planned.items()
    ]


def attempt(job: Job, key: Key, parameters: dict[str, int]) -> Trial:
    prepared = _prepared_for(job)
    _, variant, call, _ = prepared.planned[key]
    if lack := variant.lack(replace(call, tuned=parameters)):
        return Trial(parameters, "rejected", message=f"it needs {lack}")
    # Parameters that a call does not read give the same plan, which need not run again.
    plan = hashlib.sha256(repr(variant.plan(replace(call, tuned=parameters))).encode()).hexdigest()
    if (key, plan) not in prepared.results:
        with _planning_with(key, parameters):
            prepared.results[key, plan] = _checked_and_timed(prepared, parameters)
    return replace(prepared.results[key, plan], parameters=parameters)


def rematch(job: Job, key: Key, finalists: Sequence[Parameters]) -> list[float]:
    """Time the finalists again, in turns, since the least of many timings is partly luck."""
    prepared, times = _prepared_for(job), [[] for _ in finalists]  # type: ignore[var-annotated]
    for _ in range(3):
        for own, parameters in zip(times, finalists, strict=True):
            with _planning_with(key, parameters):
                own.append(timing.measure([prepared.ready()], prepared.device)[0].median)
    return [sorted(own)[1] for own in times]


@contextlib.contextmanager
def _planning_with(key: Key, parameters: Parameters) -> Iterator[None]:
    with trying(key, parameters):
        forget_plans()
        yield
    forget_plans()


def _checked_and_timed(prepared: _PreparedWorkload, parameters: dict[str, int]) -> Trial:
    guards = Guards()
    try:
        with allocating_with(guards.allocator), torch.autograd.set_multithreading_enabled(False):
            ready = prepared.ready()
            with checking() as reports:
                got = as_tuple(ready())
    except OpkilnError as error:
        return Trial(parameters, "failed", message=str(error))
    findings = (f"{f.kind}: {f.message}" for report in reports for f in report.findings)
    if problem := guards.damage() or first_mismatch(got, prepared.expected) or next(findings, None):
        return Trial(parameters, "wrong", message=problem)
    if reports:
        return Trial(parameters, "ok", simulated_microseconds(reports))
    return Trial(parameters, "ok", timing.measure([prepared.ready()], prepared.device)[0].median)
