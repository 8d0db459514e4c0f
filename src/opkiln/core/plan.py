"""A plan: immutable data that says how to run one kind of call.

It holds no address, stream or memory. Buffers are named by slot: the inputs first, then the
outputs, then the scratch.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from opkiln.core.tensors import TensorInfo


@dataclass(frozen=True)
class Buffer:
    """The address of a slot."""

    slot: int


@dataclass(frozen=True)
class Scalar:
    """One of the call's run-time numbers. `code` is its C type as a `struct` format character."""

    index: int
    code: str
    imaginary: bool = False


@dataclass(frozen=True)
class Constant:
    """A number, or an array of numbers, that is the same on every call."""

    code: str
    values: tuple[int | float, ...]


@dataclass(frozen=True)
class Struct:
    """A C struct, passed by value."""

    fields: tuple["Argument", ...]


@dataclass(frozen=True)
class TensorMap:
    """A recipe for a slot's TMA descriptor with the 128-byte swizzle; dimensions fastest first."""

    slot: int
    itemsize: int
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of all dimensions but the first
    box: tuple[int, ...]
    adds_in: torch.dtype | None = None  # Only a store that adds must know what the bits mean.

    @property
    def data_type(self) -> int:
        """The CUtensorMapDataType. For a copy, the unsigned type of the size serves every dtype."""
        if self.adds_in:
            return {torch.float16: 6, torch.bfloat16: 9}[self.adds_in]
        return {1: 0, 2: 1, 4: 2, 8: 4}[self.itemsize]


Argument = Buffer | Scalar | Constant | Struct | TensorMap


NULL = Constant("Q", (0,))  # a null pointer


def constant(code: str, *values: int | float) -> Constant:
    return Constant(code, values)


def struct(*fields: Argument) -> Struct:
    return Struct(fields)


@dataclass(frozen=True)
class Source:
    """A function to build: its files, and a C++ expression that names it inside namespace `ok`."""

    files: tuple[Path, ...]
    entry: str


def instance(name: str, *parameters: object) -> str:
    """Spell a template's instance: `instance("f", "float", 4, True)` is `f<float, 4, true>`."""
    words = (str(p).lower() if isinstance(p, bool) else str(p) for p in parameters)
    return f"{name}<{', '.join(words)}>"


@dataclass(frozen=True)
class Launch:
    """Run a function. For BANG C, the grid counts tasks, and `cluster` those of one Union."""

    source: Source
    arguments: tuple[Argument, ...]
    grid: tuple[int, int, int] = (1, 1, 1)
    block: tuple[int, int, int] = (1, 1, 1)
    cluster: int = 1  # blocks per cluster, along x
    shared_bytes: int = 0  # dynamic shared memory
    most_threads: int | None = None  # all that the CPU reads, beside the source and the arguments
    early: bool = False  # programmatic dependent launch; see ptx/dependent_launch.cuh


@dataclass(frozen=True)
class Fill:
    """Set the first `nbytes` of a dense slot to one byte value."""

    slot: int
    nbytes: int
    byte: int = 0


Step = Launch | Fill


@dataclass(frozen=True)
class Work:
    """What a variant answers when asked to plan a call."""

    steps: tuple[Step, ...]
    scratch: tuple[int, ...] = ()  # sizes in bytes


@dataclass(frozen=True)
class Plan:
    variant: str
    outputs: tuple[TensorInfo, ...]
    scratch: tuple[int, ...]
    steps: tuple[Step, ...]
    tuned: Mapping[str, int] | None = field(default=None, hash=False)  # the saved winner it follows
