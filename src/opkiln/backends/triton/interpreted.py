"""Run Triton plans on CPU tensors, in the interpreter's child process."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch

from opkiln.backends.runtime import allocate_on, slots_of
from opkiln.backends.triton.steps import Specialization
from opkiln.backends.triton.workers import WorkerFailed, ask
from opkiln.core.bound import Allocate, Run
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.packing import convert
from opkiln.core.plan import Buffer, Constant, Fill, Launch, Plan, Scalar, Step
from opkiln.core.tensors import TensorInfo
from opkiln.sim.report import KernelFault


class InterpretedRuntime:
    # Few processors, so that small tensors too reach the loops that share work out.
    target = Target("triton", 90, 4)

    def allocator(self, nbytes: int) -> Allocate:
        return allocate_on(torch.device("cpu"))

    def compile(self, step: Launch) -> object:
        raise OpkilnError("with no GPU, Triton is interpreted: there is nothing to compile")

    def prepare_plan(self, plan: Plan, inputs: Sequence[TensorInfo | None]) -> Run:
        slots = [(nbytes, name, not is_input) for nbytes, name, is_input in slots_of(plan, inputs)]

        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            buffers = [(address, *slot) for address, slot in zip(addresses, slots, strict=True)]
            # Gaps between elements travel too, so that strides and overlaps survive.
            before = [ctypes.string_at(address, nbytes) for address, nbytes, _, _ in buffers]
            steps = [_request(step, scalars) for step in plan.steps]
            try:
                after = ask("interpret", buffers, before, steps)
            except WorkerFailed as error:
                raise KernelFault(f"in Triton's interpreter, {error}") from None
            for address, old, new in zip(addresses, before, after, strict=True):
                if new:
                    _write_changes(address, old, new)

        return run


def _request(step: Step, scalars: Sequence[Any]) -> tuple[Any, ...]:
    if isinstance(step, Fill):
        return "fill", step.slot, step.byte, step.nbytes
    assert isinstance(step.source, Specialization)
    return "launch", step.source.request, step.grid, list(_values(step, scalars))


def _values(step: Launch, scalars: Sequence[Any]) -> Iterator[int | float]:
    """Return the run-time arguments, with each pointer given as its slot."""
    for argument in step.arguments:
        if isinstance(argument, Buffer):
            yield argument.slot
        elif isinstance(argument, Scalar):
            yield convert(argument, scalars[argument.index])
        else:
            assert isinstance(argument, Constant)
            yield from argument.values


def _write_changes(address: int, old: bytes, new: bytes) -> None:
    """The gaps of an output are not ours to write: another thread may be using them."""
    before, after = (numpy.frombuffer(data, numpy.uint8) for data in (old, new))
    memory = numpy.ctypeslib.as_array((ctypes.c_uint8 * len(new)).from_address(address))
    numpy.copyto(memory, after, where=before != after)
