"""Plan once for a whole class of sizes, by running the planner on symbols.

A `Symbol` acts as the integer that it holds, and its `Trace` records what is computed from it.
Each comparison narrows the symbol's bounds to the side that it took. So any sizes that keep every
symbol within its bounds lead the planner down the same path, and the recorded arithmetic gives
their plan. Whatever needs a real `int`, such as `range`, `hash` or `str`, pins the symbol to its
value. That is always right, and only makes the class smaller.
"""

import math
import operator
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

_LIMIT = 2**127 - 1  # The native executor computes in 128 bits.


class Operation(IntEnum):
    """These numbers are shared with dispatch/sizes.h."""

    INPUT = 0
    CONSTANT = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    FLOOR_DIVIDE = 5
    MODULO = 6
    AND = 7
    OR = 8
    SHIFT_LEFT = 9
    GCD = 10
    BIT_LENGTH = 11


_FUNCTIONS: dict[int, Callable[[int, int], int]] = {
    Operation.ADD: operator.add,
    Operation.SUBTRACT: operator.sub,
    Operation.MULTIPLY: operator.mul,
    Operation.FLOOR_DIVIDE: operator.floordiv,
    Operation.MODULO: operator.mod,
    Operation.AND: operator.and_,
    Operation.OR: operator.or_,
    Operation.SHIFT_LEFT: operator.lshift,
    Operation.GCD: math.gcd,
    Operation.BIT_LENGTH: lambda a, _: a.bit_length(),
}


class Instruction(NamedTuple):
    """Computes the next register from the registers a and b, and requires it to be within bounds.

    For an input, a is its place among the sizes. A constant is its own lower bound.
    """

    operation: Operation
    a: int
    b: int
    low: int
    high: int


class SizeClass(NamedTuple):
    """The sizes that one plan serves, and how to compute the numbers in it that depend on them."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]  # the register of each number

    def evaluate(self, sizes: Sequence[int]) -> list[int] | None:
        """Return the numbers for these sizes, or None if the sizes are not of this class."""
        registers: list[int] = []
        for operation, a, b, low, high in self.instructions:
            if operation <= Operation.CONSTANT:
                value = low if operation else sizes[a]
            else:
                try:
                    value = _FUNCTIONS[operation](registers[a], registers[b])
                except (ZeroDivisionError, ValueError):
                    return None
            if not low <= value <= high:
                return None
            registers.append(value)
        return [registers[at] for at in self.results]

    def encoded(self) -> tuple[bytes, bytes]:
        """Return the instructions and the results as dispatch/sizes.h reads them."""
        code = b"".join(
            b"".join(bound.to_bytes(16, "little", signed=True) for bound in each[3:])
            + struct.pack("=3i", *each[:3])
            for each in self.instructions
        )
        return code, struct.pack(f"={len(self.results)}i", *self.results)


class Trace:
    def __init__(self, sizes: Sequence[int], changing: Sequence[bool]) -> None:
        """`inputs` will hold a symbol for each size that is `changing`, and the others as given."""
        self.is_open = True
        self._symbols: dict[tuple[Operation, int, int], Symbol] = {}
        self._results: list[Symbol] = []
        self.inputs: list[Any] = []
        for at, (size, changes) in enumerate(zip(sizes, changing, strict=True)):
            symbol = self._add((Operation.INPUT, at, 0), size)
            self.inputs.append(symbol if changes else int(symbol))

    def _add(self, key: tuple[Operation, int, int], value: int) -> "Symbol":
        if key not in self._symbols:
            self._symbols[key] = Symbol(self, len(self._symbols), value)
        return self._symbols[key]

    def apply(self, operation: Operation, a: Any, b: Any) -> "Symbol":
        a, b = (x if isinstance(x, Symbol) else self._constant(x) for x in (a, b))
        assert a.trace is b.trace is self, "a symbol has outlived its plan"
        value = _FUNCTIONS[operation](a.value, b.value)
        if abs(value) > _LIMIT:
            raise OverflowError("a symbol must fit in 128 bits")
        return self._add((operation, a.register, b.register), value)

    def _constant(self, value: int) -> "Symbol":
        symbol = self._add((Operation.CONSTANT, value, 0), value)
        symbol.low = symbol.high = value
        return symbol

    def result(self, symbol: "Symbol") -> int:
        """Have a symbol computed for each call, and return its place among the numbers."""
        if not any(each is symbol for each in self._results):
            self._results.append(symbol)
        return next(at for at, each in enumerate(self._results) if each is symbol)

    def close(self) -> SizeClass:
        """End the trace. From now on its symbols act as plain integers."""
        self.is_open = False
        needed = {symbol.register for symbol in self._results}
        for (operation, a, b), symbol in reversed(self._symbols.items()):
            if operation != Operation.CONSTANT and (symbol.low, symbol.high) != (-_LIMIT, _LIMIT):
                needed.add(symbol.register)
            if operation > Operation.CONSTANT and symbol.register in needed:
                needed |= {a, b}
        renamed = {old: new for new, old in enumerate(sorted(needed))}
        instructions = tuple(
            Instruction(
                operation,
                renamed[a] if operation > Operation.CONSTANT else a * (not operation),
                renamed[b] if operation > Operation.CONSTANT else 0,
                symbol.low,
                symbol.high,
            )
            for (operation, a, b), symbol in self._symbols.items()
            if symbol.register in needed
        )
        return SizeClass(instructions, tuple(renamed[each.register] for each in self._results))


def known(number: Any) -> Any:
    """Return a symbol's value if it can have no other, and else the argument itself."""
    if isinstance(number, Symbol) and (number.low == number.high or not number.trace.is_open):
        return number.value
    return number


def _combine(operation: Operation, a: Any, b: Any) -> Any:
    a, b = known(a), known(b)
    if isinstance(a, float) or isinstance(b, float):
        return _FUNCTIONS[operation](*(int(x) if isinstance(x, Symbol) else x for x in (a, b)))
    if not (isinstance(a, (int, Symbol)) and isinstance(b, (int, Symbol))):
        return NotImplemented
    if isinstance(a, int) and isinstance(b, int):
        return _FUNCTIONS[operation](a, b)
    if operation in _COMMUTATIVE and (
        isinstance(a, int) or (isinstance(b, Symbol) and b.register < a.register)
    ):
        a, b = b, a
    if isinstance(b, int) and b == _IDENTITY.get(operation):
        return a
    if (operation, b if isinstance(b, int) else None) in _ZERO:
        return 0
    trace = a.trace if isinstance(a, Symbol) else b.trace  # type: ignore[union-attr]
    return 0 if operation == Operation.SUBTRACT and a is b else trace.apply(operation, a, b)


_COMMUTATIVE = (Operation.ADD, Operation.MULTIPLY, Operation.AND, Operation.OR, Operation.GCD)
_IDENTITY = dict.fromkeys((Operation.ADD, Operation.SUBTRACT, Operation.OR), 0)
_IDENTITY |= dict.fromkeys((Operation.MULTIPLY, Operation.FLOOR_DIVIDE), 1)
_ZERO = ((Operation.MULTIPLY, 0), (Operation.MODULO, 1))


def gcd(*numbers: int) -> int:
    """Do as `math.gcd`, which would pin a symbol."""
    divisor = 0
    for number in numbers:
        divisor = _combine(Operation.GCD, divisor, number)
    return divisor


def _operators(operation: Operation) -> tuple[Any, Any]:
    return lambda a, b: _combine(operation, a, b), lambda b, a: _combine(operation, a, b)


class Symbol:
    __slots__ = ("high", "low", "register", "trace", "value")

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value
        self.low, self.high = -_LIMIT, _LIMIT

    __add__, __radd__ = _operators(Operation.ADD)
    __sub__, __rsub__ = _operators(Operation.SUBTRACT)
    __mul__, __rmul__ = _operators(Operation.MULTIPLY)
    __floordiv__, __rfloordiv__ = _operators(Operation.FLOOR_DIVIDE)
    __mod__, __rmod__ = _operators(Operation.MODULO)
    __and__, __rand__ = _operators(Operation.AND)
    __or__, __ror__ = _operators(Operation.OR)
    __lshift__, __rlshift__ = _operators(Operation.SHIFT_LEFT)

    def __neg__(self) -> Any:
        return _combine(Operation.SUBTRACT, 0, self)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __rshift__(self, count: int) -> Any:
        return self // (1 << count)

    def __divmod__(self, divisor: int) -> Any:
        return self // divisor, self % divisor

    def __pow__(self, exponent: float) -> Any:
        return self * self if exponent == 2 else int(self) ** exponent

    def __rpow__(self, base: float) -> Any:
        return 1 << self if base == 2 else base ** int(self)

    def __truediv__(self, divisor: float) -> float:
        return int(self) / divisor

    def __rtruediv__(self, dividend: float) -> float:
        return dividend / int(self)

    def bit_length(self) -> Any:
        return _combine(Operation.BIT_LENGTH, self, 0)

    def _is_below(self, other: Any, or_equal: bool) -> bool:
        """Compare, and narrow the bounds so that the answer holds for the whole class."""
        other = known(other)
        if isinstance(other, Symbol):
            return (self - other) <= 0 if or_equal else (self - other) < 0
        if abs(other) > _LIMIT:
            return other > 0
        limit = math.floor(other) + 1 if or_equal else math.ceil(other)
        if self.trace.is_open and self.value < limit:
            self.high = min(self.high, limit - 1)
        elif self.trace.is_open:
            self.low = max(self.low, limit)
        return self.value < limit

    def __lt__(self, other: Any) -> bool:
        return self._is_below(other, or_equal=False)

    def __le__(self, other: Any) -> bool:
        return self._is_below(other, or_equal=True)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, (int, float, Symbol)) and not self < other and self <= other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        if self.trace.is_open:
            self.low = self.high = self.value
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))

    def __format__(self, form: str) -> str:
        return format(int(self), form)

    def __repr__(self) -> str:
        return repr(int(self))
