"""A pool's window and its checks, and the struct in pool.h."""

from dataclasses import dataclass
from typing import NamedTuple

from opkiln.backends.indexing import Index
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Argument, Struct, constant, instance, struct
from opkiln.core.tensors import Shape, TensorInfo

MOST_TAPS = 255  # the byte 255 means that no cell won
_LARGEST_SETTING = 2**24


class Window(NamedTuple):
    """Each pair is (down, across)."""

    size: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    ceil_mode: bool

    def checked_output(self, plane: Shape) -> Shape:
        for name, pair in zip(("kernel_size", *self._fields[1:4]), self[:4], strict=True):
            least = 0 if name == "padding" else 1
            if len(pair) != 2 or not all(least <= value <= _LARGEST_SETTING for value in pair):
                raise OpkilnError(
                    f"{name} must be one or two integers from {least} to {_LARGEST_SETTING}, "
                    f"got {pair}"
                )
        if any(pad > size // 2 for pad, size in zip(self.padding, self.size, strict=True)):
            raise OpkilnError(
                f"padding {self.padding} must be at most half of the window {self.size}"
            )
        counts = []
        for n, size, stride, pad, dilation in zip(plane, *self[:4], strict=True):
            room = n + 2 * pad - dilation * (size - 1) - 1
            count = (room + (stride - 1 if self.ceil_mode else 0)) // stride + 1
            # ceil_mode adds no window that would start past the input.
            counts.append(
                count - 1 if self.ceil_mode and (count - 1) * stride >= n + pad else count
            )
        if any(count < 1 for count in counts):
            raise OpkilnError(
                f"the window {self.size} with dilation {self.dilation} is larger than the "
                f"input {plane} with padding {self.padding}"
            )
        return tuple(counts)

    @property
    def numbers(self) -> Shape:
        return (*self.size, *self.stride, *self.padding, *self.dilation)

    @property
    def cpp(self) -> str:
        """The type of a window that is known when the kernel is compiled."""
        return instance("FixedWindow", *self.numbers)


@dataclass(frozen=True)
class Pool:
    """The tensors of a forward or backward call, all as (N, C, H, W)."""

    window: Window
    cells: TensorInfo  # x, or its gradient
    pooled: TensorInfo  # y, or its gradient
    winners: TensorInfo | None
    pointers: tuple[Argument, ...]  # in that order
    backward: bool

    @staticmethod
    def of(call: Call) -> "Pool":
        backward = call.op.is_gradient
        names = ("out", "grad", "winners") if backward else ("x", "out", "winners")
        cells, pooled = (_as_4d(call.tensor(name)) for name in names[:2])
        winners = _as_4d(call.tensor("winners")) if call.has("winners") else None
        window = Window(*map(call.option, ("kernel_size", *Window._fields[1:])))
        return Pool(window, cells, pooled, winners, tuple(map(call.pointer, names)), backward)

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        return (self.cells, self.pooled, self.winners or self.pooled)

    @property
    def channels_are_fastest(self) -> bool:
        written = self.cells if self.backward else self.pooled
        return (
            written.shape[1] > 1
            and not written.has_layout("contiguous")
            and written.strides[1] == 1
        )

    def encode(self, index: Index, fixed: bool) -> tuple[str, Struct]:
        winner = cpp_type(self.winners.dtype) if self.winners else "NoWinner"
        window = self.window.cpp if fixed else "AnyWindow"
        kind = instance("Pool", cpp_type(self.cells.dtype), winner, index.cpp, window)
        return kind, struct(
            *self.pointers,
            index(*self.cells.shape, *self.pooled.shape[2:]),
            *(index(*info.strides) for info in self.tensors),
            struct() if fixed else constant("i", *self.window.numbers),
        )


def _as_4d(info: TensorInfo) -> TensorInfo:
    if info.rank == 4:
        return info
    return TensorInfo((1, *info.shape), (0, *info.strides), info.dtype, info.misalignment)
