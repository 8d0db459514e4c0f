"""Lay a launch's arguments out as C does, once, so that a call only fills in the blanks."""

import ctypes
import struct
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Argument, Buffer, Constant, Scalar, Struct, TensorMap

TENSOR_MAP_BYTES = 128
Pack = Callable[[list[int], Sequence[Any]], bytes]


class Layout(NamedTuple):
    """The argument bytes are `struct.pack("=" + format, *pick(addresses + rest(scalars)))`.

    Where there are `maps`, their encodings stand between the addresses and the rest.
    """

    format: str
    pick: Callable[[list[Any]], tuple[Any, ...]]
    rest: Callable[[Sequence[Any]], list[Any]]
    size: int
    maps: list[TensorMap]


def packer(arguments: Sequence[Argument]) -> tuple[Pack, int]:
    """Return a function from (slot addresses, scalars) to argument bytes, and their length."""
    layout, pick, rest, size, _ = lay_out(arguments)
    pack = struct.Struct("=" + layout).pack
    return lambda addresses, scalars: pack(*pick(addresses + rest(scalars))), size


def lay_out(arguments: Sequence[Argument]) -> Layout:
    blanks: list[Buffer | Scalar | TensorMap] = []
    between = [b""]  # the fixed bytes before, between and after the blanks
    size = 0
    for piece in _pieces(arguments):
        if isinstance(piece, int):
            fixed = bytes(-size % piece)
        elif isinstance(piece, bytes):
            fixed = piece
        else:
            blanks.append(piece)
            between.append(b"")
            size += TENSOR_MAP_BYTES if isinstance(piece, TensorMap) else _alignment(piece)
            continue
        between[-1] += fixed
        size += len(fixed)

    # A call's values stand in one list: addresses, tensor maps, converted scalars, fixed bytes.
    # The number of addresses is not known here, so the others are counted from the end.
    maps = list(dict.fromkeys(blank for blank in blanks if isinstance(blank, TensorMap)))
    numbers = [blank for blank in blanks if isinstance(blank, Scalar)]
    fixed_values: list[Any] = list(between)
    layout = f"{len(between[0])}s"
    positions = [-len(between)]
    for count, blank in enumerate(blanks, start=1):
        if isinstance(blank, Buffer):
            layout += "Q"
            positions.append(blank.slot)
        elif isinstance(blank, TensorMap):
            layout += f"{TENSOR_MAP_BYTES}s"
            positions.append(maps.index(blank) - len(maps) - len(numbers) - len(between))
        else:
            layout += blank.code
            positions.append(numbers.index(blank) - len(numbers) - len(between))
        if between[count]:
            layout += f"{len(between[count])}s"
            positions.append(count - len(between))

    def with_numbers(scalars: Sequence[Any]) -> list[Any]:
        return [convert(number, scalars[number.index]) for number in numbers] + fixed_values

    rest = with_numbers if numbers else lambda scalars: fixed_values
    return Layout(layout, itemgetter(*positions), rest, size, maps)


def _pieces(arguments: Sequence[Argument]) -> Iterator[int | bytes | Buffer | Scalar | TensorMap]:
    """Flatten to fixed bytes, blanks, and integers that mean "pad to a multiple of this"."""
    for argument in arguments:
        yield _alignment(argument)
        if isinstance(argument, Constant):
            yield struct.pack(f"={len(argument.values)}{argument.code}", *argument.values)
        elif isinstance(argument, Struct):
            yield from _pieces(argument.fields) if argument.fields else [b"\0"]
            yield _alignment(argument)
        else:
            yield argument


def _alignment(argument: Argument) -> int:
    if isinstance(argument, Struct):
        return max(map(_alignment, argument.fields), default=1)
    if isinstance(argument, TensorMap):
        return 64
    return 8 if isinstance(argument, Buffer) else struct.calcsize("=" + argument.code)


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
