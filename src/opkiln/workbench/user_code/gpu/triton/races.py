"""Find races between the programs of one launch, which run one after another.

An *epoch* is a program's run up to its next releasing atomic. A program knows its own epochs, and
those that were released at an address which it has since acquired. Two accesses race if they touch
the same bytes, one writes, not both are atomic, and the later does not know the earlier's epoch.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from opkiln.sim.lines import Line

_CONFLICTS = {
    "load": ("store", "atomic"),
    "store": ("store", "load", "atomic"),
    "atomic": ("store", "load"),
}
_WHOLE = -1  # An atomic on a block of addresses is taken to synchronize through the whole tensor.


class Access(NamedTuple):
    kind: str  # "load", "store" or "atomic"
    line: Line
    program: tuple[int, int, int]
    epoch: int


class Race(NamedTuple):
    other: Access
    offset: int
    is_harmless: bool  # The later access stores the value that is already there.


class Order:
    """What the running program knows. A set of epochs is an integer with a bit for each."""

    def __init__(self) -> None:
        self.program, self.epoch = (0, 0, 0), 0
        self.accesses: list[Any] = [None]  # A shadow holds positions in this list, and 0 for none.
        self._numbers: dict[Access, int] = {}  # of the running epoch's accesses
        self._first_epoch = self._first_number = self._known = 0
        self._released: dict[int, dict[int, int]] = defaultdict(lambda: defaultdict(int))

    def begin_program(self, program: tuple[int, int, int]) -> None:
        self._next_epoch()
        self.program, self._known = program, 0
        self._first_epoch, self._first_number = self.epoch, len(self.accesses)

    def acquire(self, tensor: int, offsets: Any) -> None:
        released = self._released[tensor]
        for key in list(released) if len(offsets) > 1 else (int(offsets[0]), _WHOLE):
            self._known |= released.get(key, 0)

    def release(self, tensor: int, offsets: Any) -> None:
        own = (2 << self.epoch) - (1 << self._first_epoch)
        key = _WHOLE if len(offsets) > 1 else int(offsets[0])
        self._released[tensor][key] |= self._known | own
        self._next_epoch()

    def number_of(self, access: Access) -> int:
        if access not in self._numbers:
            self._numbers[access] = len(self.accesses)
            self.accesses.append(access)
        return self._numbers[access]

    def unordered(self, numbers: Any) -> Any:
        """Tell which of these earlier accesses the running program does not know of."""
        unknown = (numbers > 0) & (numbers < self._first_number)
        if self._known and unknown.any():
            others = numpy.unique(numbers[unknown])
            known = [n for n in others.tolist() if self._known >> self.accesses[n].epoch & 1]
            unknown &= ~numpy.isin(numbers, known)
        return unknown

    def _next_epoch(self) -> None:
        self.epoch += 1
        self._numbers = {}


class Shadow:
    """For each cell of a tensor: its last store, and a load and an atomic that may yet race."""

    def __init__(self, size: int) -> None:
        self._size, self._cell = size, 0  # A cell is as wide as the narrowest access so far.
        self._numbers: dict[str, Any] = {}

    def visit(
        self,
        order: Order,
        access: Access,
        offsets: Any,
        itemsize: int,
        changes: Callable[[], Any] | None,
    ) -> Race | None:
        """Record an access, and return its gravest race. `changes` says which values are new."""
        cells = self._cells(offsets, itemsize)
        races = []
        for kind in _CONFLICTS[access.kind]:
            if (
                kind in self._numbers
                and (racing := order.unordered(self._numbers[kind][cells])).any()
            ):
                grave = racing & changes()[:, None] if changes else racing
                row, column = numpy.argwhere(grave if grave.any() else racing)[0]
                other = order.accesses[self._numbers[kind][cells[row, column]]]
                races.append(Race(other, int(offsets[row]), not grave.any()))
        if access.kind not in self._numbers:
            self._numbers[access.kind] = numpy.zeros(-(-self._size // self._cell), numpy.int32)
        own, number = self._numbers[access.kind], order.number_of(access)
        if access.kind == "store":
            own[cells] = number
        else:  # An earlier one that this program does not know of stays, as it may yet race.
            earlier = own[cells]
            own[cells] = numpy.where(order.unordered(earlier), earlier, number)
        return min(races, key=lambda race: race.is_harmless, default=None)

    def _cells(self, offsets: Any, itemsize: int) -> Any:
        """Return a row of cells for each offset."""
        if itemsize < self._cell:
            self._numbers = {k: v.repeat(self._cell // itemsize) for k, v in self._numbers.items()}
        self._cell = min(self._cell or itemsize, itemsize)
        first = (offsets // self._cell)[:, None]
        return first if itemsize == self._cell else first + numpy.arange(itemsize // self._cell)
