"""Run BANG C plans through cncc and CNRT. Tensors live on the host and travel for each call."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import torch

from opkiln.backends.bang.cncc import Cncc
from opkiln.backends.bang.steps import INCLUDE, library_text
from opkiln.backends.checking import current_checks
from opkiln.backends.runtime import allocate_on, slots_of
from opkiln.backends.simulated import entry_arguments
from opkiln.core.bound import Allocate, Run
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import load_library
from opkiln.core.plan import Fill, Launch, Plan, Source, Step
from opkiln.core.tensors import TensorInfo
from opkiln.core.tuning import Hardware
from opkiln.sim.bang.build import ARCH
from opkiln.sim.device import Allocation, merged
from opkiln.sim.report import Report

_TO_DEVICE, _TO_HOST = 0, 2
# CNRT's attributes have names but no documented numbers, so compiled code must ask for them.
_PROBE = "probe.mlu"


class NoDevice(OpkilnError):
    """cncc is there, and no MLU that the kernels can use."""


class CnrtRuntime:
    def __init__(self, cncc: Cncc) -> None:
        self._cncc, self._lock = cncc, threading.Lock()
        self._kernels: dict[Source, ctypes.CDLL] = {}
        self._cnrt = load_library(cncc.build_library((INCLUDE / _PROBE).read_text("utf-8"), ARCH))
        arch, cores = ctypes.c_int(), ctypes.c_int()
        if self._cnrt.opkiln_probe(byref(arch), byref(cores)):
            raise NoDevice(f"{cncc.path} is there, but CNRT sees no MLU")
        if arch.value // 100 != ARCH // 100:
            raise NoDevice(f"the MLU is an mtp_{arch.value}, and the kernels need mtp_{ARCH}")
        self._cnrt.cnrtGetErrorStr.restype = ctypes.c_char_p
        self.target = Target("bang", ARCH, cores.value)
        if not cncc.is_stand_in:
            self.target = Hardware("bang", ARCH, cores.value, f"MLU mtp_{arch.value} {cores.value}")

    def allocator(self, nbytes: int) -> Allocate:
        return allocate_on(torch.device("cpu"))

    def compile(self, step: Launch) -> object:
        if step.source not in self._kernels:
            image = self._cncc.build_library(library_text(step.source), ARCH)
            self._kernels[step.source] = load_library(image)
        return self._kernels[step.source]

    def prepare_plan(self, plan: Plan, inputs: Sequence[TensorInfo | None]) -> Run:
        slots = slots_of(plan, inputs)
        outputs = list(enumerate(plan.outputs, start=len(inputs)))
        for step in plan.steps:
            if isinstance(step, Launch):
                self.compile(step)

        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            memory = [Allocation(a, *slot) for a, slot in zip(addresses, slots, strict=True)]
            with self._lock, self._mirrored(memory) as on_device:
                with self._timed():
                    for step in plan.steps:
                        self._step(step, on_device, scalars)
                for slot, info in outputs:
                    self._download(addresses[slot], on_device[slot], info)

        return run

    def _step(self, step: Step, addresses: list[int], scalars: Sequence[Any]) -> None:
        if isinstance(step, Fill):
            address = c_void_p(addresses[step.slot])
            return self._call("cnrtMemset", address, step.byte, c_size_t(step.nbytes))
        library = self._kernels[step.source]
        library.oksim_entry(*entry_arguments(library, step, addresses, scalars))
        self._call("cnrtGetLastError")

    @contextlib.contextmanager
    def _mirrored(self, memory: Sequence[Allocation]) -> Iterator[list[int]]:
        """Give each slot an address on the device. Slots that overlap here overlap there."""
        addresses = [0] * len(memory)
        with contextlib.ExitStack() as stack:
            self._call("cnrtSetDevice", 0)
            for start, nbytes, _, initialized in merged(memory):
                self._call("cnrtMalloc", byref(pointer := c_void_p()), c_size_t(nbytes))
                stack.callback(self._cnrt.cnrtFree, pointer)
                if initialized:
                    self._call("cnrtMemcpy", pointer, c_void_p(start), c_size_t(nbytes), _TO_DEVICE)
                for slot, each in enumerate(memory):
                    if start <= each.address < start + nbytes:
                        addresses[slot] = (pointer.value or 0) + each.address - start
            yield addresses

    def _download(self, to: int, source: int, info: TensorInfo) -> None:
        """The gaps between an output's elements are not ours to write."""
        size = info.dtype.itemsize
        if not info.numel:
            return
        arrived = torch.empty(info.span * size, dtype=torch.uint8)
        pointers = c_void_p(arrived.data_ptr()), c_void_p(source)
        self._call("cnrtMemcpy", *pointers, c_size_t(arrived.numel()), _TO_HOST)
        host = torch.frombuffer((ctypes.c_char * len(arrived)).from_address(to), dtype=torch.uint8)
        layout = (*info.shape, size), (*(stride * size for stride in info.strides), 1)
        host.as_strided(*layout).copy_(arrived.as_strided(*layout))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start, end, microseconds = c_void_p(), c_void_p(), ctypes.c_float()
        with contextlib.ExitStack() as stack:
            for notifier in (start, end):
                self._call("cnrtNotifierCreate", byref(notifier))
                stack.callback(self._cnrt.cnrtNotifierDestroy, notifier)
            self._call("cnrtPlaceNotifier", start, None)
            yield
            self._call("cnrtPlaceNotifier", end, None)
            self._call("cnrtQueueSync", None)
            self._call("cnrtNotifierDuration", start, end, byref(microseconds))
        if checks := current_checks():
            checks.reports.append(Report(measured_us=microseconds.value))

    def _call(self, name: str, *arguments: Any) -> None:
        if code := self._cnrt[name](*arguments):
            text = self._cnrt.cnrtGetErrorStr(code).decode(errors="replace")
            raise OpkilnError(f"{name} failed with {code} ({text})")
