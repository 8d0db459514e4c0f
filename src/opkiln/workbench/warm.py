"""Compile ahead of time the kernels that the default variants need for some workloads."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from opkiln.backends import runtime_for
from opkiln.core.contract import Operator, Workload
from opkiln.core.plan import Launch, Source
from opkiln.workbench.support.plans import plans_of
from opkiln.workbench.support.workloads import shapes_of


def launches_for(
    work: Sequence[tuple[Operator, Workload]], backend: str, device: torch.device
) -> list[Launch]:
    """Return one launch of each kernel that these workloads use, forward and backward."""
    target = runtime_for(backend, device).target
    found: dict[Source, Launch] = {}
    for op, workload in work:
        for plan in plans_of(op, shapes_of(workload), target, None, backward=True):
            found.update({step.source: step for step in plan.steps if isinstance(step, Launch)})
    return list(found.values())


def compile_all(launches: Sequence[Launch], backend: str, device: torch.device) -> Iterator[object]:
    """Compile the launches' kernels in parallel, and yield once for each.

    Threads are enough, since each compiler is a process or releases the GIL.
    """
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        yield from pool.map(runtime_for(backend, device).compile, launches)
