"""The host's half of indexing.h: order and merge dimensions, and encode them for a kernel."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.core.plan import Constant, Struct, constant, instance, struct
from opkiln.core.tensors import ALIGNMENT, MAX_RANK, TensorInfo

# Kernels are compiled for these ranks, and others are padded up, so new shapes rarely compile.
_COMPILED_RANKS = (1, 2, 3, 5, MAX_RANK + 1)
# A grid may overshoot the data by a few blocks, and those positions must not wrap either.
_INT32_LIMIT = 2**31 - 2**24


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor, in elements


@dataclass(frozen=True)
class Index:
    """The integer type of positions and offsets."""

    bits: int

    @staticmethod
    def covering(tensors: Iterable[TensorInfo]) -> "Index":
        largest = max(max(info.numel, info.span) for info in tensors)
        return Index(32 if largest < _INT32_LIMIT else 64)

    @property
    def cpp(self) -> str:
        return f"i{self.bits}"

    def __call__(self, *values: int) -> Constant:
        return constant("i" if self.bits == 32 else "q", *values)

    def divisor(self, value: int) -> Constant:
        """Encode a `Divisor<Index>`."""
        value = max(value, 1)
        shift = (value - 1).bit_length()
        magic = (2**self.bits * (2**shift - value)) // value + 1
        return constant("I" if self.bits == 32 else "Q", value, magic, shift)


INDEX64 = Index(64)


@dataclass(frozen=True)
class Space:
    """Dimensions, fastest first, with the strides of some tensors. There is always at least one."""

    axes: tuple[Axis, ...]

    @staticmethod
    def of(shape: Sequence[int], *strides: Sequence[int], by: int = 0) -> "Space":
        """Merge a shape into as few dimensions as can be, in the memory order of tensor `by`."""
        axes = [Axis(size, tuple(s[dim] for s in strides)) for dim, size in enumerate(shape)]
        return Space.merging(reversed(axes), len(strides), by)

    @staticmethod
    def merging(axes: Iterable[Axis], num_tensors: int, by: int = 0) -> "Space":
        merged: list[Axis] = []
        for axis in sorted(axes, key=lambda axis: abs(axis.strides[by]) or math.inf):
            if axis.size == 1:
                continue
            if merged and axis.strides == tuple(merged[-1].size * s for s in merged[-1].strides):
                merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
            else:
                merged.append(axis)
        return Space(tuple(merged) or (Axis(1, (1,) * num_tensors),))

    @property
    def count(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    @property
    def inner(self) -> Axis:
        return self.axes[0]

    def without(self, *positions: int) -> "Space":
        rest = tuple(axis for at, axis in enumerate(self.axes) if at not in positions)
        return Space(rest or (Axis(1, (1,) * len(self.inner.strides)),))

    def in_steps_of(self, width: int) -> "Space":
        """Walk the same box `width` inner elements at a time. A last step may be partial."""
        size, strides = self.inner
        steps = ceil_div(size, width)
        inner = Axis(steps, tuple(stride * width if steps > 1 else 0 for stride in strides))
        return Space((inner, *self.axes[1:]))

    def encode(self, index: Index) -> tuple[str, Struct]:
        """Return the C++ type and the argument."""
        num_tensors = len(self.inner.strides)
        rank = next(rank for rank in _COMPILED_RANKS if rank >= len(self.axes))
        axes = self.axes + (Axis(1, (0,) * num_tensors),) * (rank - len(self.axes))
        argument = struct(
            index(self.count),
            *(index.divisor(axis.size) for axis in axes),
            *(index(*axis.strides) for axis in axes),
        )
        return instance("Space", index.cpp, rank, num_tensors), argument


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two_from(n: int) -> int:
    """Return the smallest power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()


def common_power_of_two(limit: int, *numbers: int) -> int:
    """Return the largest power of two that divides `limit` and all of `numbers`."""
    bits = functools.reduce(operator.or_, numbers, limit)
    return bits & -bits


def are_aligned(*byte_offsets: int) -> bool:
    """Tell whether all are multiples of the widest access."""
    return functools.reduce(operator.or_, byte_offsets, 0) % ALIGNMENT == 0


def typical_of(size: int) -> int:
    """Round a size up, by 1% at most if it is large, to one that stands for its neighbours.

    A cost model that sees only this makes one choice for all of them, so one plan can serve them.
    """
    if size <= 16:
        return int(size)
    step = (
        16 if size <= 512 else max(32 if size <= 2048 else 64, int(power_of_two_from(size)) // 256)
    )
    return int(ceil_div(size, step)) * step
