"""What dispatch needs of a backend on one device."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch

from opkiln.core.call import Target
from opkiln.core.plan import Launch, Plan, Step
from opkiln.core.tensors import Shape, TensorInfo

SHARED_HEADERS = Path(__file__).with_name("include")

# Runs one step, given the address of every slot and the call's scalars.
Run = Callable[[list[int], Sequence[Any]], None]
# Allocates (shape, strides, dtype) from PyTorch's allocator.
Allocate = Callable[[Shape, Shape, torch.dtype], torch.Tensor]


class Runtime(Protocol):
    target: Target

    def allocator(self, nbytes: int) -> Allocate:
        """Return the function that allocates a tensor of this size."""

    def compile(self, step: Launch) -> object:
        """Only fill the disk cache."""

    def prepare(self, step: Step) -> Run:
        """Compile and load what the step needs. The result may be called from any thread."""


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


def quick_allocator(device: torch.device) -> Allocate:
    """Inductor's way in to the allocator, at a third of the host cost of `torch.empty`.

    On CUDA it allocates on the current device.
    """
    name = f"_empty_strided_{device.type}"
    return getattr(torch._C._dynamo.guards, name, None) or allocate_on(device)
