"""Check each access of one launch: it must stay in a tensor, and race with no other program."""

import ctypes
import sys
import types
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy
import torch
import triton

from opkiln.sim.lines import Line
from opkiln.sim.report import Finding
from opkiln.workbench.user_code.gpu import torch_device
from opkiln.workbench.user_code.gpu.state import SimulatedGpu
from opkiln.workbench.user_code.gpu.triton.races import Access, Order, Shadow

if TYPE_CHECKING:
    from opkiln.workbench.user_code.gpu.triton.counts import Counts

HELPERS = "_opkiln"  # Every interpreted function has a variable of this name.
_TRITON = f"{Path(triton.__file__).parent}/"
_MOST_POLLS = 10_000
_VERBS = {"load": "reads", "store": "writes", "atomic": "atomically updates"}


class Stop(BaseException):
    """A fault ends the launch."""


def is_users(code: types.CodeType) -> bool:
    """Tell whether this is interpreted code, and not of Triton's own library."""
    return HELPERS in code.co_freevars and not code.co_filename.startswith(_TRITON)


def kernel_line() -> Line:
    """Return the line of the user's kernel that is running."""
    frame: types.FrameType | None = sys._getframe()
    while frame:
        if is_users(frame.f_code):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return Line("", 0)


class _Tensor:
    """The memory of one tensor, with all its views."""

    def __init__(self, start: int, size: int, name: str) -> None:
        self.start, self.size, self.name = start, size, name
        self.shadow = Shadow(size)
        self.written = size, 0  # These offsets bound what the launch has written.

    def contents(self, offsets: Any, dtype: Any) -> Any:
        raw = numpy.ctypeslib.as_array((ctypes.c_uint8 * self.size).from_address(self.start))
        return raw[: self.size - self.size % dtype.itemsize].view(dtype)[offsets // dtype.itemsize]


class Accesses:
    def __init__(
        self, gpu: SimulatedGpu, kernel: str, arguments: Mapping[str, torch.Tensor]
    ) -> None:
        self.gpu, self._kernel = gpu, kernel
        self._tensors: dict[int, _Tensor] = {}
        for name, x in arguments.items():
            start, size = x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()
            self._tensors.setdefault(start, _Tensor(start, size, f"`{name}`"))
        self.counts: Counts | None = None
        self._order = Order()
        self._findings: dict[object, Finding] = {}
        self._polls: Counter[tuple[int, bytes]] = Counter()

    def begin_program(self, program: tuple[int, int, int]) -> None:
        self._order.begin_program(program)
        if self.counts:
            self.counts.begin_program()
        self._polls.clear()

    def load(self, addresses: Any, itemsize: int, is_volatile: bool) -> None:
        for tensor, offsets in self._located("load", addresses, itemsize):
            if is_volatile:  # This is how a program reads a flag that another one sets.
                self._poll(tensor, offsets, itemsize)
                self._order.acquire(tensor.start, offsets)
            else:
                self._visit("load", tensor, offsets, itemsize)

    def store(self, addresses: Any, itemsize: int, values: Any) -> None:
        for tensor, offsets in self._located("store", addresses, itemsize):
            self._visit(
                "store", tensor, offsets, itemsize, values if len(values) == len(offsets) else None
            )

    def atomic(self, addresses: Any, itemsize: int, semantics: str) -> None:
        for tensor, offsets in self._located("atomic", addresses, itemsize):
            self._poll(tensor, offsets, itemsize)
            if "ACQUIRE" in semantics:
                self._order.acquire(tensor.start, offsets)
            self._visit("atomic", tensor, offsets, itemsize)
            if "RELEASE" in semantics:
                self._order.release(tensor.start, offsets)

    def fail(self, kind: str, what: str, hint: str = "") -> NoReturn:
        self._add(kind, "error", what, hint)
        raise Stop

    def finish(self) -> list[Finding]:
        for tensor in self._tensors.values():
            if (first := tensor.written[0]) < tensor.written[1]:
                torch_device.runtime().oksim_set_written(
                    tensor.start + first, tensor.written[1] - first
                )
        return list(self._findings.values())

    def _add(self, kind: str, severity: str, what: str, hint: str) -> None:
        message = f"{self._kernel}: program {self._order.program} {what}"
        at = kernel_line()
        self._findings.setdefault((kind, severity, at), Finding(kind, severity, *at, message, hint))

    def _located(self, kind: str, addresses: Any, itemsize: int) -> Iterator[tuple[_Tensor, Any]]:
        """Yield each tensor that the access touches, with its offsets there. Most have one."""
        while addresses.size:
            first, last = int(addresses.min()), int(addresses.max())
            tensor = self._tensor_near(first)
            if not tensor or not 0 <= first - tensor.start <= tensor.size - itemsize:
                self._fail_out_of_bounds(kind, first, itemsize, tensor)
            if first % itemsize:
                self.fail(
                    "misaligned", f"uses address {first:#x}, which is not a multiple of {itemsize}"
                )
            offsets, most = addresses - tensor.start, tensor.size - itemsize
            if last - tensor.start > most:
                offsets, addresses = offsets[offsets <= most], addresses[offsets > most]
            else:
                addresses = addresses[:0]
            if kind != "load":
                begin, end = tensor.written
                end = max(end, int(offsets.max()) + itemsize)
                tensor.written = min(begin, first - tensor.start), end
            if self.counts:
                self.counts.access(kind, tensor.name, tensor.start, offsets, itemsize)
            yield tensor, offsets

    def _tensor_near(self, address: int) -> _Tensor | None:
        for tensor in self._tensors.values():
            if 0 <= address - tensor.start < tensor.size:
                return tensor
        found = (ctypes.c_size_t * 2)()
        if not torch_device.runtime().oksim_allocation_near(address % 2**64, found):
            return None
        return self._tensors.setdefault(found[0], _Tensor(found[0], found[1], "a tensor"))

    def _fail_out_of_bounds(
        self, kind: str, address: int, itemsize: int, tensor: _Tensor | None
    ) -> NoReturn:
        if not tensor:
            what = f"{_VERBS[kind]} address {address % 2**64:#x}, which is in no live tensor"
            self.fail("out-of-bounds", what, "check the offsets, and that none overflows 32 bits")
        index, count = (address - tensor.start) // itemsize, tensor.size // itemsize
        what = f"{_VERBS[kind]} element {index} of {tensor.name}, which has {count}"
        self.fail("out-of-bounds", what, "give the access a mask, such as offsets < n")

    def _visit(
        self, kind: str, tensor: _Tensor, offsets: Any, itemsize: int, values: Any = None
    ) -> None:
        if not self.gpu.check:
            return
        access = Access(kind, kernel_line(), self._order.program, self._order.epoch)
        changes = None
        if values is not None:
            bits = numpy.dtype(f"u{itemsize}")
            changes = lambda: tensor.contents(offsets, bits) != values.view(bits)  # noqa: E731
        if not (race := tensor.shadow.visit(self._order, access, offsets, itemsize, changes)):
            return
        other, here = race.other, access.line
        where = f"line {other.line.number}"
        where += "" if other.line.file == here.file else f" of {Path(other.line.file).name}"
        what = (
            f"{_VERBS[kind]} element {race.offset // itemsize} of {tensor.name}, which program "
            f"{other.program} {_VERBS[other.kind]} at {where}, and nothing orders the two"
        )
        if race.is_harmless:
            self._add(
                "race", "warning", f"{what}; the value does not change", "let one program write it"
            )
        else:
            hint = "programs run in any order: use an atomic, a buffer for each, or a second launch"
            self._add("race", "error", what, hint)

    def _poll(self, tensor: _Tensor, offsets: Any, itemsize: int) -> None:
        """Programs run one after another, so one that waits for a later one would never end."""
        if len(offsets) > 1024:
            return
        seen = tensor.contents(offsets, numpy.dtype(f"u{itemsize}")).tobytes()
        key = tensor.start + int(offsets[0]), seen
        if (count := self._polls[key] + 1) == 1:
            self._polls.clear()
        self._polls[key] = count
        if count > _MOST_POLLS:
            self.fail(
                "unsupported",
                f"keeps waiting for a value in {tensor.name} that no earlier program wrote",
                "programs run one at a time here; on a GPU this hangs unless all fit at once",
            )
