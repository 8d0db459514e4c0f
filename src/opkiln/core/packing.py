"""Lay a launch's arguments out as C does, once, so that a call only fills in the blanks."""

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opkiln.core.bound import Action, Blank, BoundStep, Patch
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Argument, Buffer, Constant, Scalar, Struct, TensorMap
from opkiln.core.symbolic import Symbol, known

TENSOR_MAP_BYTES = 128
PATCH = struct.Struct("=4i")


class Layout:
    """A C struct under construction: its fixed bytes, and the patches that fill its blanks."""

    def __init__(self) -> None:
        self.record = bytearray()
        self.patches: list[Patch] = []
        self.maps: list[TensorMap] = []  # The caller must patch these in, at `map_offsets`.
        self.map_offsets: list[int] = []

    @property
    def size(self) -> int:
        return len(self.record)

    def add(self, *arguments: Argument) -> None:
        for argument in arguments:
            self.pad_to(_alignment(argument))
            match argument:
                case Constant(code, values):
                    self._add_numbers(code, values)
                case Buffer(slot):
                    self.add_blank(8, Blank.ADDRESS, slot)
                case Scalar(index, code, imaginary):
                    real = Blank.REAL if code in "fd" else Blank.INTEGER
                    self.add_blank(_size(code), Blank.IMAGINARY if imaginary else real, index)
                case TensorMap():
                    self.maps.append(argument)
                    self.map_offsets.append(self.size)
                    self.record += bytes(TENSOR_MAP_BYTES)
                case Struct(fields):
                    self.add(*fields or [Constant("B", (0,))])
                    self.pad_to(_alignment(argument))

    def add_blank(self, nbytes: int, blank: Blank, index: int = 0) -> None:
        self.patches.append(Patch(self.size, nbytes, blank, index))
        self.record += bytes(nbytes)

    def add_layout(self, other: "Layout") -> None:
        """Append bytes that were laid out from an origin of their own."""
        self.patches += [each._replace(offset=self.size + each.offset) for each in other.patches]
        self.maps += other.maps
        self.map_offsets += [self.size + offset for offset in other.map_offsets]
        self.record += other.record

    def pad_to(self, multiple: int) -> None:
        self.record += bytes(-self.size % multiple)

    def step(self, action: Action, fail: Callable[[int], None] | None = None) -> BoundStep:
        patches = b"".join(PATCH.pack(*each) for each in self.patches)
        return BoundStep(action, bytes(self.record), patches, fail)

    def _add_numbers(self, code: str, values: Iterable[Any]) -> None:
        for value in map(known, values):
            if isinstance(value, Symbol) and code in "iIqQ":
                # Sizes that would not fit are left out of the plan's class.
                bits, is_signed = 8 * _size(code), code.islower()
                if -is_signed << bits - 1 <= value < 1 << bits - is_signed:
                    self.add_blank(_size(code), Blank.NUMBER, value.trace.result(value))
                    continue
            self.record += struct.pack(f"={code}", value)


def lay_out(arguments: Sequence[Argument]) -> Layout:
    layout = Layout()
    layout.add(*arguments)
    return layout


def pack(arguments: Sequence[Argument], addresses: list[Any], scalars: Sequence[Any]) -> bytes:
    """Return the arguments' bytes for one call, given the address of each slot.

    If there are tensor maps, the bytes of each follow the addresses, in the order of `Layout.maps`.
    """
    layout = lay_out(arguments)
    record = layout.record
    for patch in layout.patches:
        apply(patch, record, addresses, scalars)
    for at, offset in enumerate(layout.map_offsets, start=-len(layout.maps)):
        record[offset : offset + len(addresses[at])] = addresses[at]
    return bytes(record)


def apply(
    patch: tuple[int, ...],
    record: bytearray,
    addresses: Sequence[int],
    scalars: Sequence[Any],
    numbers: Sequence[int] = (),
) -> None:
    """Fill in an address, a number or a scalar."""
    offset, nbytes, blank, index = patch
    if blank > Blank.INTEGER:
        code = "f" if nbytes == 4 else "d"
        value = convert(Scalar(index, code, blank == Blank.IMAGINARY), scalars[index])
        return struct.pack_into(f"={code}", record, offset, value)
    if blank == Blank.INTEGER:
        whole = int(convert(Scalar(index, "q"), scalars[index]))
    else:
        whole = numbers[index] if blank else addresses[index]
    record[offset : offset + nbytes] = whole.to_bytes(16, "little", signed=True)[:nbytes]


def _size(code: str) -> int:
    return struct.calcsize(f"={code}")


def _alignment(argument: Argument) -> int:
    if isinstance(argument, Struct):
        return max(map(_alignment, argument.fields), default=1)
    if isinstance(argument, TensorMap):
        return 64
    return 8 if isinstance(argument, Buffer) else _size(argument.code)


def convert(scalar: Scalar, value: Any) -> int | float:
    """Convert as a C cast does: floats overflow to infinity and integers wrap."""
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise OpkilnError(f"an integer must fit in 64 bits, got one of {value.bit_length()}")
    part = value.imag if scalar.imaginary else value.real
    if scalar.code == "f":
        return ctypes.c_float(part).value
    if scalar.code == "d":
        return float(part)
    return ctypes.c_int64(part).value
