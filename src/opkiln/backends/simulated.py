"""What the runtimes of the two simulators share: run a plan on CPU tensors, launch by launch."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from opkiln.backends.checking import Checks, current_checks
from opkiln.backends.runtime import allocate_on, slots_of
from opkiln.core.bound import Allocate, Run
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.packing import pack
from opkiln.core.plan import Fill, Launch, Plan, Source, Step
from opkiln.core.tensors import TensorInfo
from opkiln.sim.device import Allocation, Device
from opkiln.sim.report import KernelFault


class SimulatedRuntime:
    """A kernel is a library whose `oksim_entry` takes eight numbers and the packed arguments."""

    device: Device
    target: Target

    def __init__(self) -> None:
        self._kernels: dict[tuple[Source, bool, bool, int], tuple[bytes, ctypes.CDLL]] = {}

    def build(self, source: Source, checked: bool, counted: bool) -> bytes:
        raise NotImplementedError

    def operands(self, step: Launch, addresses: list[int]) -> list[Any]:
        """Return the addresses, followed by whatever else the step's arguments are packed from."""
        return addresses

    def allocator(self, nbytes: int) -> Allocate:
        return allocate_on(torch.device("cpu"))

    def compile(self, step: Launch) -> object:
        return self._kernel(step.source, None)

    def prepare_plan(self, plan: Plan, inputs: Sequence[TensorInfo | None]) -> Run:
        slots = slots_of(plan, inputs)

        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            memory = [Allocation(a, *slot) for a, slot in zip(addresses, slots, strict=True)]
            self._run(plan.steps, memory, current_checks(), addresses, scalars)

        return run

    def _kernel(self, source: Source, checks: Checks | None) -> tuple[bytes, ctypes.CDLL]:
        checked, counted = bool(checks), bool(checks and checks.count)
        if (key := (source, checked, counted, self.target.arch)) not in self._kernels:
            image = self.build(source, checked, counted)
            self._kernels[key] = image, self.device.load(image)
        return self._kernels[key]

    def _run(
        self,
        steps: Sequence[Step],
        memory: Sequence[Allocation],
        checks: Checks | None,
        addresses: list[int],
        scalars: Sequence[Any],
    ) -> None:
        # Compile first: other threads can use the device meanwhile.
        launches = (step for step in steps if isinstance(step, Launch))
        kernels = {step.source: self._kernel(step.source, checks) for step in launches}
        options = (True, checks.count, checks.seed) if checks else (False, False, 0)
        with self.device.session(memory, *options):
            for step in steps:
                if isinstance(step, Fill):
                    self.device.fill(addresses[step.slot], step.byte, step.nbytes)
                    continue
                image, library = kernels[step.source]
                operands = self.operands(step, addresses)
                library.oksim_entry(*entry_arguments(library, step, operands, scalars))
                report = self.device.take_report(image, lines=bool(checks and checks.count))
                if checks:
                    checks.reports.append(report)
                if report.errors:
                    raise KernelFault("\n".join(map(str, report.errors)))


def entry_arguments(
    library: ctypes.CDLL, step: Launch, addresses: list[int], scalars: Sequence[Any]
) -> tuple[Any, bytes]:
    arguments = pack(step.arguments, addresses, scalars)
    expected = ctypes.c_size_t.in_dll(library, "oksim_entry_bytes").value
    if len(arguments) != expected:
        raise OpkilnError(
            f"{step.source.entry} takes {expected} bytes of arguments, "
            f"and its plan gives {len(arguments)}"
        )
    return (ctypes.c_uint * 8)(*step.grid, *step.block, step.shared_bytes, step.cluster), arguments
