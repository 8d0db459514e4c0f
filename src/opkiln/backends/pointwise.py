"""A pointwise operator as the backends see it: a C++ functor over strided operands."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from opkiln.backends.indexing import INDEX64, Space
from opkiln.backends.runtime import SHARED_HEADERS
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_bits, cpp_type
from opkiln.core.plan import Buffer, Struct, instance, struct
from opkiln.core.tensors import Shape, TensorInfo, broadcast_strides


@dataclass(frozen=True)
class Operand:
    """A view of one of a call's tensors. Offsets and strides count elements."""

    slot: int
    info: TensorInfo
    is_output: bool
    cpp: str
    strides: Shape
    start: int = 0
    channels: int = 1  # elements that the functor takes together, such as a pixel's colours
    channel_stride: int = 1

    def with_last_as_channels(self) -> "Operand":
        *strides, last = self.strides
        return replace(
            self, strides=tuple(strides), channels=self.info.shape[-1], channel_stride=last
        )

    def from_index(self, dim: int, index: int) -> "Operand":
        return replace(self, start=self.start + index * self.strides[dim])

    def stepping(self, dim: int, step: int) -> "Operand":
        strides = list(self.strides)
        strides[dim] *= step
        return replace(self, strides=tuple(strides))

    def encode(self, step: int, access: str = "Scattered") -> tuple[str, Struct]:
        """Return the C++ type and the argument, given the stride along the inner dimension."""
        kind = instance("Operand", self.is_output, self.cpp, self.channels, f"Access::k{access}")
        return kind, struct(Buffer(self.slot), INDEX64(self.start, step, self.channel_stride))


def operands(call: Call, shape: Shape | None = None, bits: bool = False) -> list[Operand]:
    """List the call's outputs and then its inputs, which is the order that a functor takes.

    With `shape` they are broadcast to it. With `bits` they are moved rather than computed on.
    """
    slots = [*range(len(call.inputs), len(call.tensors)), *range(len(call.inputs))]
    return [
        Operand(
            slot,
            info,
            is_output=slot >= len(call.inputs),
            cpp=(cpp_bits if bits else cpp_type)(info.dtype),
            strides=info.strides if shape is None else broadcast_strides(info, shape),
        )
        for slot in slots
        for info in [call.tensors[slot]]
    ]


@dataclass(frozen=True)
class Loop:
    file: Path  # defines the functor
    functor: str
    shape: Shape
    operands: list[Operand]
    members: Struct = field(default_factory=struct)  # of the functor

    @property
    def space(self) -> Space:
        """The loop's dimensions, in the memory order of its first output."""
        return Space.of(self.shape, *(operand.strides for operand in self.operands))

    def encode_operands(
        self, space: Space, accesses: list[str] | None = None
    ) -> tuple[tuple[str, ...], tuple[Struct, ...]]:
        accesses = accesses or ["Scattered"] * len(self.operands)
        encoded = map(Operand.encode, self.operands, space.inner.strides, accesses)
        kinds, arguments = zip(*encoded, strict=True)
        return kinds, arguments


def moving(shape: Shape, destination: Operand, source: Operand) -> Loop:
    """Make the loop that copies one view to another."""
    return Loop(SHARED_HEADERS / "operand.h", "Identity", shape, [destination, source])
