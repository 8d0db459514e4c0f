"""A plan bound to a device. It is plain data, which Python and native code can both run.

Each step is a record of bytes, laid out as a struct in dispatch/executor.h, and a list of patches.
To run a step, copy its record, apply the patches, and call the function that the record names.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from opkiln.core.symbolic import SizeClass
from opkiln.core.tensors import Shape

# Allocates (shape, strides, dtype) from PyTorch's allocator.
Allocate = Callable[[Shape, Shape, torch.dtype], torch.Tensor]
# Runs a simulator, given the address of every slot and the call's scalars.
Run = Callable[[list[int], Sequence[Any]], None]


class Blank(IntEnum):
    """What a patch writes."""

    ADDRESS = 0  # of the slot `index`
    NUMBER = 1  # the number `index` of the plan's size class
    INTEGER = 2  # the call's scalar `index`
    REAL = 3
    IMAGINARY = 4
    STREAM = 5
    TENSOR_MAP = 6  # encoded from the recipe that starts at byte `index` of the same record


class Patch(NamedTuple):
    offset: int
    nbytes: int
    blank: Blank
    index: int  # type: ignore[assignment]


class Action(IntEnum):
    HOST_CALL = 0
    HOST_FILL = 1
    DEVICE_LAUNCH = 2
    DEVICE_FILL = 3


class BoundStep(NamedTuple):
    action: Action
    record: bytes
    patches: bytes  # four 32-bit integers for each Patch
    fail: Callable[[int], None] | None = None  # raises the error for a driver's status


class Allocation(NamedTuple):
    """A negative size or stride, ~i, stands for the number i of the plan's size class."""

    allocate: Allocate
    shape: Shape
    strides: Shape
    dtype: torch.dtype


class BoundPlan(NamedTuple):
    code: bytes  # This and `results` are `sizes`, encoded.
    results: bytes
    allocations: tuple[Allocation, ...]  # the outputs, and then the scratch
    steps: tuple[BoundStep | Run, ...]
    returned: int  # the length of the list of outputs, or -1 for one tensor alone
    sizes: SizeClass
