"""Run a bound plan from Python. executor.h does the same natively, and names these records."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_ubyte, c_void_p
from typing import Any

import torch

from opkiln.core import packing
from opkiln.core.bound import Action, Blank, BoundPlan, BoundStep
from opkiln.core.signature import Arguments

_put_address = struct.Struct("=Q").pack_into
_HOST_CALL = struct.Struct("=Qq")
_FILL = struct.Struct("=QQqqQ")
_DEVICE_LAUNCH = struct.Struct("=QQ8x56x")
_RECIPE = struct.Struct("=QQ120x6I")


def run(
    plan: BoundPlan, numbers: Sequence[int], addresses: list[int], scalars: Arguments, stream: int
) -> Any:
    """Return the plan's outputs. `addresses` are those of the tensors that were given."""
    fresh = []
    for allocate, shape, strides, dtype in plan.allocations:
        if numbers:
            shape = tuple([numbers[~n] if n < 0 else n for n in shape])
            strides = tuple([numbers[~n] if n < 0 else n for n in strides])
        fresh.append(allocate(shape, strides, dtype))
        addresses.append(fresh[-1].data_ptr())
    for step in plan.steps:
        if not isinstance(step, BoundStep):
            step(addresses, scalars)
        elif status := _run_step(step, numbers, addresses, scalars, stream):
            assert step.fail
            step.fail(status)
    return fresh[0] if plan.returned < 0 else fresh[: plan.returned]


def _run_step(
    step: BoundStep, numbers: Sequence[int], addresses: list[int], scalars: Arguments, stream: int
) -> int:
    """Return the driver's status, which is 0 for success."""
    record = bytearray(step.record)
    start = ctypes.addressof(ctypes.c_char.from_buffer(record))
    of_addresses, others = _patches(step.patches)
    for offset, slot in of_addresses:
        _put_address(record, offset, addresses[slot])
    for patch in others:
        offset, _, blank, index = patch
        if blank < Blank.STREAM:
            packing.apply(patch, record, addresses, scalars, numbers)
        elif blank == Blank.STREAM:
            _put_address(record, offset, stream)
        elif status := _encode(record, start, index, start + offset):
            return status

    if step.action == Action.HOST_CALL:
        function, most_threads = _HOST_CALL.unpack_from(record)
        threads = min(most_threads, torch.get_num_threads())
        return _function(function, c_void_p, c_int)(start + _HOST_CALL.size, threads)
    if step.action == Action.DEVICE_LAUNCH:
        launch, kernel = _DEVICE_LAUNCH.unpack_from(record)
        # CU_LAUNCH_PARAM_BUFFER_POINTER, its value, CU_LAUNCH_PARAM_BUFFER_SIZE, its value, end.
        extra = struct.pack("=5Q", 1, start + _DEVICE_LAUNCH.size, 2, start + 16, 0)
        return _function(launch, *[c_void_p] * 4)(start + 24, kernel, None, extra)
    memset, *fill = _FILL.unpack_from(record)
    if step.action == Action.DEVICE_FILL:
        return _function(memset, c_void_p, c_ubyte, c_size_t, c_void_p)(*fill)
    ctypes.memset(*fill[:3])
    return 0


@functools.lru_cache(maxsize=1024)
def _patches(packed: bytes) -> tuple[list[tuple[int, int]], list[tuple[int, ...]]]:
    """Return the offset and the slot of each address, and the other patches."""
    patches = list(packing.PATCH.iter_unpack(packed))
    of_addresses = [(at, slot) for at, _, blank, slot in patches if blank == Blank.ADDRESS]
    return of_addresses, [each for each in patches if each[2] != Blank.ADDRESS]


def _encode(record: bytearray, start: int, recipe: int, to: int) -> int:
    encode, address, data_type, rank, *settings = _RECIPE.unpack_from(record, recipe)
    arrays = (start + recipe + offset for offset in (16, 56, 96, 116))
    room = ctypes.create_string_buffer(2 * packing.TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(room) + -ctypes.addressof(room) % 64
    function = _function(encode, c_void_p, c_int, c_int, *[c_void_p] * 5, *[c_int] * 4)
    status = function(aligned, data_type, rank, address, *arrays, *settings)
    ctypes.memmove(to, aligned, packing.TENSOR_MAP_BYTES)
    return status


@functools.cache
def _function(address: int, *parameters: Any) -> Any:
    return ctypes.CFUNCTYPE(c_int, *parameters)(address)
