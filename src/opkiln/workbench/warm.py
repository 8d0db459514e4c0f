"""Compile ahead of time: whatever the default variants need for some workloads."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from opkiln.backends import runtime_for
from opkiln.core.contract import Backward, Operator, Workload
from opkiln.core.plan import Launch, Plan, Source
from opkiln.core.registry import Target, preferably
from opkiln.core.samples import Samples
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch.planning import make_plan


def plans_of(
    op: Operator, arguments: Arguments, target: Target, variant: str | None, backward: bool
) -> list[Plan]:
    """Those of a call and of its gradient. Only the tensors' shapes are read."""
    plans = []

    def run(op: Operator, *arguments: Any, variant: str | None = preferably(variant)) -> Any:
        tensors, scalars, options = op.signature.split(arguments)
        infos: Any = tuple(
            x if x is None else TensorInfo.of(x, x.storage_offset() * x.itemsize) for x in tensors
        )
        plans.append(make_plan(op, target, infos, scalars, options, variant))
        outputs = plans[-1].outputs
        return op.signature.result(
            [torch.empty_strided(o.shape, o.strides, dtype=o.dtype, device="meta") for o in outputs]
        )

    outputs = as_tuple(run(op, *arguments, variant=variant))
    tensors, scalars, options = op.signature.split(arguments)
    if backward and op.gradient and tensors[0].dtype.is_floating_point and tensors[0].itemsize > 1:
        facts = [
            (None, None, False) if x is None else (tuple(x.shape), x.dtype, x.is_floating_point())
            for x in tensors
        ]
        shapes, dtypes, needed = zip(*facts, strict=True)
        saved = op.gradient.saved(tensors, outputs)
        op.gradient.rule(Backward(run, outputs, saved, shapes, dtypes, needed, scalars + options))
    return plans


class _ShapesOnly(Samples):
    @property
    def device(self) -> torch.device:
        return torch.device("meta")

    def random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device="meta")


def shapes_of(workload: Workload) -> Arguments:
    """Its arguments, on the meta device."""
    return workload.arguments(_ShapesOnly(workload.dtype, torch.Generator()), workload.shape)


def launches_for(
    work: Sequence[tuple[Operator, Workload]], backend: str, device: torch.device
) -> list[Launch]:
    """One for each kernel."""
    target = runtime_for(backend, device).target
    found: dict[Source, Launch] = {}
    for op, workload in work:
        for plan in plans_of(op, shapes_of(workload), target, None, backward=True):
            found.update({step.source: step for step in plan.steps if isinstance(step, Launch)})
    return list(found.values())


def compile_all(launches: Sequence[Launch], backend: str, device: torch.device) -> Iterator[object]:
    """Yields once for each. Compilers are processes or release the GIL, so threads will do."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        yield from pool.map(runtime_for(backend, device).compile, launches)
    finally:
        pool.shutdown(cancel_futures=True)
