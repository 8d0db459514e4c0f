"""See a call of matmul or linear as a batch of products. This builds the struct in product.h."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from opkiln.backends.indexing import Axis, Index, Space, are_aligned, ceil_div
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import NULL, Argument, Buffer, Struct, constant, instance, struct
from opkiln.core.tensors import Shape, TensorInfo, broadcast_strides, last_two_swapped, unsqueezed

SKINNY_ROWS = 4


@dataclass(frozen=True)
class Matrices:
    """A tensor as (*batch, outer, inner). For a and b, `inner` is the dimension that is summed."""

    slot: int
    info: TensorInfo

    @property
    def steps(self) -> Shape:
        return self.info.strides[-2:]

    @property
    def is_k_major(self) -> bool:
        """Whether memory runs along the inner dimension."""
        (outer, inner), (outer_step, inner_step) = self.info.shape[-2:], self.steps
        if inner_step == outer_step == 1:  # A dimension of size 1 may have any stride.
            return inner >= outer
        return inner_step == 1 or (outer_step != 1 and inner_step <= outer_step)


@dataclass(frozen=True)
class Bias:
    slot: int
    info: TensorInfo
    step: int  # from one column to the next; 0 if one number serves all

    @staticmethod
    def of(call: Call, columns: int) -> "Bias":
        info = call.tensor("bias")
        return Bias(call.slot("bias"), info, broadcast_strides(info, (columns,))[0])


@dataclass(frozen=True)
class Product:
    c: Matrices
    a: Matrices
    b: Matrices  # transposed: (n, k)
    bias: Bias | None
    activation: str | None
    is_transposed: bool = False  # see product.h
    order: tuple[int, int, int] = (1, 1, 1)  # tiles down, across, and in a band; see TileOrder

    @staticmethod
    def of(call: Call) -> "Product":
        is_linear = call.op.base == "linear"
        names = ("x", "weight") if is_linear else ("a", "b")
        c, a, b = map(call.tensor, ("out", *names))
        if b.rank == 1:
            b, c = unsqueezed(b, 0), unsqueezed(c, c.rank)
        elif not is_linear:  # The weight of a linear layer is transposed already.
            b = replace(b, shape=last_two_swapped(b.shape), strides=last_two_swapped(b.strides))
        if a.rank == 1:
            a, c = unsqueezed(a, 0), unsqueezed(c, c.rank - 1)
        batch = c.shape[:-2]
        a, b = (
            replace(x, shape=shape, strides=broadcast_strides(x, shape))
            for x in (a, b)
            for shape in [(*batch, *x.shape[-2:])]
        )
        # Matrices of a that meet one b, and lie as rows would, are one taller matrix.
        rows = Space.of(c.shape[:-1], c.strides[:-1], a.strides[:-1], (*b.strides[:-2], 0))
        if batch and len(rows.axes) == 1 and (rows.inner.strides[2] == 0 or rows.count == 1):
            c, a = (_flattened(x, rows.inner, at) for at, x in enumerate((c, a)))
            b = replace(b, shape=b.shape[-2:], strides=b.strides[-2:])
        slots = map(call.slot, ("out", *names))
        c_matrices, a_matrices, b_matrices = map(Matrices, slots, (c, a, b))
        bias = Bias.of(call, c.shape[-1]) if call.has("bias") else None
        activation = call.option("activation") if is_linear else None
        return Product(c_matrices, a_matrices, b_matrices, bias, activation)

    def transposed(self) -> "Product":
        info = self.c.info
        info = replace(
            info, shape=last_two_swapped(info.shape), strides=last_two_swapped(info.strides)
        )
        c = Matrices(self.c.slot, info)
        return replace(self, c=c, a=self.b, b=self.a, is_transposed=not self.is_transposed)

    @property
    def dtype(self) -> torch.dtype:
        return self.a.info.dtype

    @property
    def is_widened(self) -> bool:
        """Whether c takes the float32 sums as they are. It then lies as one split's sums do."""
        return self.c.info.dtype != self.dtype

    @property
    def sizes(self) -> tuple[int, int, int]:
        """m, n and k."""
        return self.c.info.shape[-2], self.c.info.shape[-1], self.a.info.shape[-1]

    def tiles(self, height: int, width: int) -> int:
        m, n, _ = self.sizes
        return self.batch.count * ceil_div(m, height) * ceil_div(n, width)

    def tiled(self, height: int, width: int, band: int = 8) -> "Product":
        """Return the product for a kernel that finds its tiles by `Product::tile`."""
        m, n, _ = self.sizes
        return replace(self, order=(ceil_div(m, height), ceil_div(n, width), band))

    @cached_property
    def batch(self) -> Space:
        strides = (x.info.strides[:-2] for x in (self.c, self.a, self.b))
        return Space.of(self.c.info.shape[:-2], *strides)

    @cached_property
    def index(self) -> Index:
        return Index.covering(x.info for x in (self.c, self.a, self.b, self.bias) if x)

    def encode(
        self,
        index: Index,
        per_split: int | None = None,
        partial: Argument = NULL,
        stored: torch.dtype | None = None,
    ) -> tuple[str, Struct]:
        batch_type, batch = self.batch.encode(index)
        activation = f"Activation::k{str(self.activation).title()}"
        bias_step = self.bias.step if self.bias else 0
        kind = instance(
            "Product", cpp_type(stored or self.dtype), batch_type, activation, self.is_transposed
        )
        down, across, band = self.order
        counts = (down * across, band * across, band, down % band)
        return kind, struct(
            *(Buffer(x.slot) for x in (self.c, self.a, self.b)),
            Buffer(self.bias.slot) if self.bias else NULL,
            partial,
            batch,
            index(*self.sizes, per_split or self.sizes[2]),
            index(*self.c.steps, *self.a.steps, *self.b.steps, bias_step),
            struct(*map(Index(32).divisor, counts), constant("i", down // band)),
        )


def is_aligned(x: Matrices, k_major: bool) -> bool:
    """Tell whether x is dense in that direction, in rows that all start on 16 bytes."""
    shape, strides, fastest = x.info.shape, list(x.info.strides), -1 if k_major else -2
    dense_rows = strides[fastest] == 1 and (strides[-3 - fastest] > 0 or shape[-3 - fastest] == 1)
    strides[fastest] = 0
    starts = (
        step * x.info.dtype.itemsize for size, step in zip(shape, strides, strict=True) if size > 1
    )
    return dense_rows and are_aligned(x.info.misalignment, *starts)


def has_whole_vectors(x: Matrices, k_major: bool) -> bool:
    """Tell whether x's rows in that direction are aligned, and end on 16 bytes too."""
    length = x.info.shape[-1 if k_major else -2]
    return is_aligned(x, k_major) and are_aligned(length * x.info.dtype.itemsize)


def distinct_shape(info: TensorInfo) -> Shape:
    """Return the shape, with a broadcast batch counted once."""
    batch = zip(info.shape[:-2], info.strides[:-2], strict=True)
    return (*(size if step else 1 for size, step in batch), *info.shape[-2:])


def few_rows(call: Call) -> str | None:
    return None if Product.of(call).sizes[0] <= SKINNY_ROWS else f"at most {SKINNY_ROWS} rows"


def _flattened(x: TensorInfo, rows: Axis, position: int) -> TensorInfo:
    return replace(
        x, shape=(rows.size, x.shape[-1]), strides=(rows.strides[position], x.strides[-1])
    )
