"""What is known of a tensor without its data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

MAX_RANK = 16
# The widest access a kernel makes, in bytes. Plans depend on addresses only modulo this.
ALIGNMENT = 16
CACHE_LINE = 128  # a GPU's, in bytes

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorInfo:
    shape: Shape
    strides: Shape
    dtype: torch.dtype
    misalignment: int = 0  # the address modulo ALIGNMENT

    @staticmethod
    def of(tensor: torch.Tensor, address: int = 0) -> "TensorInfo":
        return TensorInfo(tuple(tensor.shape), tensor.stride(), tensor.dtype, address % ALIGNMENT)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The elements from its first in memory to its last, gaps included."""
        steps = ((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return 1 + sum(steps) if self.numel else 0

    def is_dense_in(self, order: Sequence[int]) -> bool:
        """Tell whether the elements fill memory with no gaps, with `order` slowest first."""
        expected = dense(self.shape, self.dtype, order).strides
        return all(
            size == 1 or stride == wanted
            for size, stride, wanted in zip(self.shape, self.strides, expected, strict=True)
        )

    def has_layout(self, layout: str) -> bool:
        if layout == "contiguous":
            return self.is_dense_in(range(self.rank))
        if layout == "channels_last":
            return self.rank == 4 and self.is_dense_in((0, 2, 3, 1))
        return True


def dense(
    shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
) -> TensorInfo:
    """Describe a new tensor with its dimensions in `order`, slowest first, or else row-major."""
    strides = [0] * len(shape)
    step: Any = 1  # symbolic under torch.compile
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = step
        step = step * at_least_one(shape[dim])
    return TensorInfo(tuple(shape), tuple(strides), dtype)


def at_least_one(size: Any) -> Any:
    """Under torch.compile, `max` would make it compile again for an empty tensor."""
    return torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else max(size, 1)


def last_two_swapped(values: Shape) -> Shape:
    return (*values[:-2], values[-1], values[-2])


def unsqueezed(x: TensorInfo, at: int, count: int = 1) -> TensorInfo:
    """Insert `count` dimensions of size 1 before dimension `at`."""
    shape = (*x.shape[:at], *(1,) * count, *x.shape[at:])
    return replace(x, shape=shape, strides=(*x.strides[:at], *(0,) * count, *x.strides[at:]))


def broadcast_strides(info: TensorInfo, shape: Sequence[int]) -> Shape:
    """Return the strides that read `info` as if it had been expanded to `shape`."""
    missing = len(shape) - info.rank
    pairs = zip(info.shape, info.strides, shape[missing:], strict=True)
    return (0,) * missing + tuple(stride if own == size else 0 for own, stride, size in pairs)


def dense_like(shape: Sequence[int], dtype: torch.dtype, *inputs: TensorInfo) -> TensorInfo:
    """Describe a new tensor laid out as its inputs are. As in PyTorch, the first one decides."""
    all_strides = [broadcast_strides(info, shape) for info in inputs]

    def compare(a: int, b: int) -> int:
        """Positive if dimension a should be slower than b, negative if faster, 0 if open."""
        for strides in all_strides:
            if strides[a] == 0 or strides[b] == 0:
                continue
            if strides[a] != strides[b]:
                return 1 if strides[a] > strides[b] else -1
            if shape[a] > shape[b]:
                return 1
        return 0

    # Broadcast dimensions compare with nothing, so this is an insertion sort that steps over them.
    fastest_first = list(reversed(range(len(shape))))
    for start in range(1, len(shape)):
        at = start
        for before in reversed(range(start)):
            verdict = compare(fastest_first[before], fastest_first[at])
            if verdict < 0:
                break
            if verdict > 0:
                fastest_first[before], fastest_first[at] = fastest_first[at], fastest_first[before]
                at = before
    return dense(shape, dtype, fastest_first[::-1])
