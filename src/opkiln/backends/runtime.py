"""What dispatch needs of a backend on one device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol, Self, runtime_checkable

import torch

from opkiln.core.bound import Allocate, Blank, BoundStep, Run
from opkiln.core.call import Target
from opkiln.core.packing import Layout
from opkiln.core.plan import Buffer, Fill, Launch, Plan, Step, constant
from opkiln.core.tensors import TensorInfo

SHARED_HEADERS = Path(__file__).with_name("include")


class Runtime(Protocol):
    """Each is also a Launcher or a Simulator."""

    target: Target

    def allocator(self, nbytes: int) -> Allocate:
        """Return the function that allocates a tensor of this size."""

    def compile(self, step: Launch) -> object:
        """Only fill the disk cache."""


class Launcher(Runtime, Protocol):
    def bind(self, step: Step) -> BoundStep:
        """Compile and load what the step needs. The result may be run from any thread."""


class Gpu(Launcher, Protocol):
    context_check: bytes  # for the native executor

    def for_current_stream(self) -> Self: ...

    def current_stream(self) -> AbstractContextManager[int]: ...


@runtime_checkable
class Simulator(Protocol):
    """A runtime that takes a plan whole, since to check it, it must know each buffer's size."""

    def prepare_plan(self, plan: Plan, inputs: Sequence[TensorInfo | None]) -> Run: ...


class Slot(NamedTuple):
    nbytes: int  # from its first element to its last, gaps included
    name: str
    is_input: bool


def slots_of(plan: Plan, inputs: Sequence[TensorInfo | None]) -> list[Slot]:
    def reach(info: TensorInfo | None) -> int:
        return 0 if info is None else info.span * info.dtype.itemsize

    return [
        *(Slot(reach(info), f"input {i}", True) for i, info in enumerate(inputs)),
        *(Slot(reach(info), f"output {i}", False) for i, info in enumerate(plan.outputs)),
        *(Slot(nbytes, f"scratch {i}", False) for i, nbytes in enumerate(plan.scratch)),
    ]


def allocate_on(device: torch.device) -> Allocate:
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )


def fill_record(step: Fill, memset_on_device: int = 0) -> Layout:
    """Lay out the `Fill` of dispatch/executor.h."""
    record = Layout()
    record.add(constant("Q", memset_on_device), Buffer(step.slot))
    record.add(constant("q", step.byte, step.nbytes))
    record.add_blank(8, Blank.STREAM)
    return record
