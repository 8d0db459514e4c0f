"""Run CUDA plans on CPU tensors, in the simulator."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from opkiln.backends.checking import Checks, current_checks
from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.backends.runtime import Allocate, Run, allocate_on
from opkiln.core.errors import OpkilnError
from opkiln.core.packing import packer
from opkiln.core.plan import Fill, Launch, Plan, Source, Step
from opkiln.core.registry import Target
from opkiln.core.sources import joined
from opkiln.core.tensors import TensorInfo
from opkiln.sim.cuda import device
from opkiln.sim.cuda.build import ARCH, PROCESSORS
from opkiln.sim.report import KernelFault


class SimulatedRuntime:
    target = Target("cuda", ARCH, PROCESSORS)

    def allocator(self, nbytes: int) -> Allocate:
        return allocate_on(torch.device("cpu"))

    def prepare(self, step: Step) -> Run:
        """A step alone says nothing of its buffers' sizes, so it runs unchecked."""
        return lambda addresses, scalars: _run((step,), (), None, addresses, scalars)

    def prepare_plan(self, plan: Plan, inputs: Sequence[TensorInfo | None]) -> Run:
        slots = [
            *((_reach(info), f"input {i}", True) for i, info in enumerate(inputs)),
            *((_reach(info), f"output {i}", False) for i, info in enumerate(plan.outputs)),
            *((nbytes, f"scratch {i}", False) for i, nbytes in enumerate(plan.scratch)),
        ]

        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            memory = [device.Allocation(a, *slot) for a, slot in zip(addresses, slots, strict=True)]
            _run(plan.steps, memory, current_checks(), addresses, scalars)

        return run


def _run(
    steps: Sequence[Step],
    memory: Sequence[device.Allocation],
    checks: Checks | None,
    addresses: list[int],
    scalars: Sequence[Any],
) -> None:
    # Compile first: other threads can use the device meanwhile.
    launches = (step for step in steps if isinstance(step, Launch))
    kernels = {step.source: _kernel(step.source, checks is not None) for step in launches}
    with device.session(memory, True, checks.count, checks.seed) if checks else device.session():
        for step in steps:
            if isinstance(step, Fill):
                device.fill(addresses[step.slot], step.byte, step.nbytes)
                continue
            if step.cluster > 1:
                raise OpkilnError(f"{step.source.entry}: the simulator does not model clusters")
            arguments = packer(step.arguments)[0](addresses, scalars)
            report = kernels[step.source].launch(
                step.grid, step.block, step.shared_bytes, arguments
            )
            if checks:
                checks.reports.append(report)
            if report.errors:
                raise KernelFault("\n".join(map(str, report.errors)))


@functools.cache
def _kernel(source: Source, checked: bool) -> device.Kernel:
    text = joined(source.files, INCLUDE_DIRS) + "using namespace ok;\n"
    return device.Kernel(text, f"ok::{source.entry}", checked)


def _reach(info: TensorInfo | None) -> int:
    return 0 if info is None else info.span * info.dtype.itemsize
