"""The simulator inside this process, running kernels on memory that the caller owns."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import load_library
from opkiln.sim.cuda.build import RUNTIME, build_kernel
from opkiln.sim.report import Report, read_report

_lock = threading.RLock()  # there is one device


class Allocation(NamedTuple):
    address: int
    nbytes: int
    name: str
    initialized: bool


class Kernel:
    """One kernel, built and loaded."""

    def __init__(self, text: str, entry: str, checked: bool) -> None:
        self._entry = entry
        self._image = build_kernel(text, entry, checked)
        self._library = load(self._image)
        self._argument_bytes = ctypes.c_size_t.in_dll(self._library, "oksim_entry_bytes").value

    def launch(
        self, grid: Sequence[int], block: Sequence[int], shared_bytes: int, arguments: bytes
    ) -> Report:
        """Call it inside `session`."""
        if len(arguments) != self._argument_bytes:
            raise OpkilnError(
                f"{self._entry} takes {self._argument_bytes} bytes of arguments, "
                f"and its plan gives {len(arguments)}"
            )
        self._library.oksim_entry((ctypes.c_uint * 7)(*grid, *block, shared_bytes), arguments)
        return take_report(self._image)


def load(image: bytes) -> ctypes.CDLL:
    with _lock:
        _runtime()
        return load_library(image)


def take_report(image: bytes) -> Report:
    """What the library `image` has done since the last report. Call it inside `session`."""
    return read_report(_runtime().oksim_take_report().decode(errors="replace"), image)


def reserve(nbytes: int) -> int:
    """The address of device memory to lend from. Simulated host code may not touch it."""
    with _lock:
        if not (address := _runtime().oksim_reserve(nbytes)):
            raise OpkilnError(f"the simulator has no room for {nbytes} more bytes")
        return address


@contextlib.contextmanager
def session(
    allocations: Sequence[Allocation] = (), check: bool = False, count: bool = False, seed: int = 0
) -> Iterator[None]:
    """Hold the device for some launches. When checking, they may touch only `allocations`."""
    with _lock:
        runtime, merged = _runtime(), _merged(allocations)
        runtime.oksim_set_options(check, count, seed)
        try:
            for address, nbytes, name, initialized in merged:
                runtime.oksim_lend(address, nbytes, name.encode(), initialized)
            yield
        finally:
            for allocation in merged:
                runtime.oksim_take_back(allocation.address)


def fill(address: int, byte: int, nbytes: int) -> None:
    """Call it inside `session`."""
    _runtime().oksim_fill(address, byte, nbytes)


def _merged(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Views of one storage may overlap, and a byte can belong to one allocation only."""
    merged: list[Allocation] = []
    for each in sorted(allocation for allocation in allocations if allocation.nbytes):
        if merged and each.address < merged[-1].address + merged[-1].nbytes:
            last = merged.pop()
            nbytes = max(last.nbytes, each.address + each.nbytes - last.address)
            name, initialized = f"{last.name} and {each.name}", last.initialized or each.initialized
            merged.append(Allocation(last.address, nbytes, name, initialized))
        else:
            merged.append(each)
    return merged


@functools.cache
def _runtime() -> ctypes.CDLL:
    runtime = load_library(RUNTIME.image())
    size, flag = ctypes.c_size_t, ctypes.c_bool
    runtime.oksim_set_options.argtypes = (flag, flag, ctypes.c_uint64)
    runtime.oksim_lend.argtypes = (size, size, ctypes.c_char_p, flag)
    runtime.oksim_reserve.argtypes, runtime.oksim_reserve.restype = (size,), size
    runtime.oksim_take_back.argtypes = (size,)
    runtime.oksim_fill.argtypes = (size, ctypes.c_int, size)
    runtime.oksim_take_report.restype = ctypes.c_char_p
    return runtime


# A fork waits for the running launch, so that the child finds the device free and in one piece.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
