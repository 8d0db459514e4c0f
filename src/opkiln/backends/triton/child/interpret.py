"""Run a plan's steps in Triton's interpreter, on copies of its buffers."""

import ctypes
import itertools
import json
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy
import triton
import triton.language as tl
from triton.runtime import interpreter

from opkiln.backends.triton.child import corrections
from opkiln.backends.triton.child.requests import Node, constant_of, is_constant, kernel_of, rebuilt

_MARGIN = 4096  # between buffers, so that running off one is not taken for reading the next
Buffer = tuple[int, int, str, bool]  # its address in the parent, bytes, name, and whether written

corrections.install()


def serve(buffers: list[Buffer], contents: list[bytes], steps: list[Any]) -> list[bytes | None]:
    """Interpret a plan, and return the new contents of the buffers that it may write."""
    offsets, size = _placed(buffers)
    memory = numpy.zeros(size + _MARGIN, numpy.uint8)
    addresses = [memory.ctypes.data + -memory.ctypes.data % 256 + offset for offset in offsets]
    for address, data in zip(addresses, contents, strict=True):
        ctypes.memmove(address, data, len(data))
    corrections.buffers[:] = [(a, *rest) for a, (_, *rest) in zip(addresses, buffers, strict=True)]
    for kind, *step in steps:
        if kind == "fill":
            ctypes.memset(addresses[step[0]], *step[1:])
        else:
            _launch(addresses, *step)
    return [
        ctypes.string_at(address, nbytes) if is_written else None
        for address, nbytes, _, is_written in corrections.buffers
    ]


def _placed(buffers: Sequence[Buffer]) -> tuple[list[int], int]:
    """Return each buffer's offset and the total size, keeping alignment and overlaps."""
    offsets, shift, end = [0] * len(buffers), 0, -1
    for slot, (address, nbytes, _, _) in sorted(enumerate(buffers), key=lambda each: each[1][0]):
        if address >= end:
            shift = (end + shift + _MARGIN - address) // 256 * 256
        offsets[slot], end = address + shift, max(end, address + nbytes)
    return offsets, end + shift


def _launch(addresses: list[int], text: str, grid: tuple[int, ...], values: list[Any]) -> None:
    request, remaining = json.loads(text), iter(values)
    kernel = kernel_of(request)
    arguments = rebuilt(request["parameters"], lambda leaf, _: _value(leaf, remaining, addresses))
    interpreter.interpreter_builder.set_grid_dim(*grid)
    for program in itertools.product(*map(range, grid)):
        interpreter.interpreter_builder.set_grid_idx(*program)
        try:
            with numpy.errstate(all="ignore"):
                kernel(*arguments)
        except Exception as error:
            raise RuntimeError(f"{_whereabouts(error)}, program {program[:2]}:") from error


def _value(leaf: Node, values: Iterator[Any], addresses: list[int]) -> Any:
    if is_constant(leaf):
        return constant_of(leaf)
    dtype, value = tl.str_to_ty(leaf["type"], None), next(values)
    data = numpy.array([addresses[value] if dtype.is_ptr() else value])
    handle = interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    return tl.tensor(handle, dtype)


def _whereabouts(error: Exception) -> str:
    """Find the innermost line of the kernel in a traceback."""
    not_kernels = (str(Path(triton.__file__).parent), str(Path(__file__).parent))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(not_kernels)] or frames
    return f"{own[-1].filename}:{own[-1].lineno}"
