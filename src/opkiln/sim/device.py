"""Run a simulator inside this process, on memory that the caller owns."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import load_library
from opkiln.sim.report import Counting, Report, read_report
from opkiln.sim.toolchain import RuntimeLibrary


class Allocation(NamedTuple):
    address: int
    nbytes: int
    name: str
    initialized: bool


class Device:
    def __init__(self, runtime: RuntimeLibrary) -> None:
        self._runtime = runtime
        self._lent: list[int] = []
        self._lock = lock = threading.RLock()
        # A fork waits for the running launch, so that the child finds the device in one piece.
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )

    def load(self, image: bytes) -> ctypes.CDLL:
        with self._lock:
            assert self.native
            return load_library(image)

    def take_report(self, image: bytes, lines: bool = True) -> Report:
        """Return what the library `image` has done since the last report. Call it in `session`.

        Looking up source lines starts a process, so without `lines` that is done only for findings.
        """
        text = self.native.oksim_take_report().decode(errors="replace")
        return read_report(text, image if lines or '"severity"' in text else b"")

    def reserve(self, nbytes: int) -> int:
        """Return the address of new device memory, which simulated host code may not touch."""
        with self._lock:
            if not (address := self.native.oksim_reserve(nbytes)):
                raise OpkilnError(f"the simulator has no room for {nbytes} more bytes")
            return address

    @contextlib.contextmanager
    def session(
        self,
        allocations: Sequence[Allocation] = (),
        check: bool = False,
        count: int = Counting.NONE,
        seed: int = 0,
    ) -> Iterator[None]:
        """Hold the device for some launches. When checking, they may touch only `allocations`."""
        with self._lock:
            self.native.oksim_set_options(check, count, seed)
            try:
                for allocation in merged(allocations):
                    self.lend(allocation)
                yield
            finally:
                while self._lent:
                    self.native.oksim_take_back(self._lent.pop())

    def lend(self, allocation: Allocation) -> None:
        """Let kernels touch one more allocation, until the session ends."""
        address, nbytes, name, initialized = allocation
        self.native.oksim_lend(address, nbytes, name.encode(), initialized)
        self._lent.append(address)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        """Set device memory to one byte value, and mark it as initialized. Call it in `session`."""
        self.native.oksim_fill(address, byte, nbytes)

    @functools.cached_property
    def native(self) -> ctypes.CDLL:
        native = load_library(self._runtime.image())
        size, flag = ctypes.c_size_t, ctypes.c_bool
        native.oksim_set_options.argtypes = (flag, ctypes.c_int, ctypes.c_uint64)
        native.oksim_lend.argtypes = (size, size, ctypes.c_char_p, flag)
        native.oksim_reserve.argtypes, native.oksim_reserve.restype = (size,), size
        native.oksim_take_back.argtypes = (size,)
        native.oksim_fill.argtypes = (size, ctypes.c_int, size)
        native.oksim_take_report.restype = ctypes.c_char_p
        return native


def merged(allocations: Sequence[Allocation]) -> list[Allocation]:
    """Merge allocations that overlap, as views of one storage may, so each byte has one owner."""
    whole: list[Allocation] = []
    for each in sorted(allocation for allocation in allocations if allocation.nbytes):
        if whole and each.address < whole[-1].address + whole[-1].nbytes:
            last = whole.pop()
            nbytes = max(last.nbytes, each.address + each.nbytes - last.address)
            name, initialized = f"{last.name} and {each.name}", last.initialized or each.initialized
            whole.append(Allocation(last.address, nbytes, name, initialized))
        else:
            whole.append(each)
    return whole
