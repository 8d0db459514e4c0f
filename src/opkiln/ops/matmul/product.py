"""See a call of matmul or linear as a batch of products. This builds the struct in product.h."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from opkiln.backends.indexing import Axis, Index, Space
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import NULL, Argument, Buffer, Source, Struct, instance, struct
from opkiln.core.registry import Call
from opkiln.core.tensors import Shape, TensorInfo, broadcast_strides, last_two_swapped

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
    def runs_along_inner(self) -> bool:
        (outer, inner), (outer_step, inner_step) = self.info.shape[-2:], self.steps
        if inner_step == outer_step == 1:  # a size of 1 leaves its stride free
            return inner >= outer
        return inner_step == 1 or (outer_step != 1 and inner_step <= outer_step)


@dataclass(frozen=True)
class Product:
    c: Matrices
    a: Matrices
    b: Matrices  # transposed: (n, k)
    bias: TensorInfo | None
    activation: str | None

    @staticmethod
    def of(call: Call) -> "Product":
        (c,), (a, b, *rest) = call.outputs, call.inputs
        if b.rank == 1:
            b, c = _with_dim(b, 0), _with_dim(c, c.rank)
        elif not rest:  # linear's weight is transposed already
            b = replace(b, shape=last_two_swapped(b.shape), strides=last_two_swapped(b.strides))
        if a.rank == 1:
            a, c = _with_dim(a, 0), _with_dim(c, c.rank - 1)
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
        tensors = Matrices(call.output().slot, c), Matrices(0, a), Matrices(1, b)
        return Product(*tensors, *((rest[0], *call.options) if rest else (None, None)))

    @property
    def dtype(self) -> torch.dtype:
        return self.c.info.dtype

    @property
    def sizes(self) -> tuple[int, int, int]:
        """m, n and k."""
        return self.c.info.shape[-2], self.c.info.shape[-1], self.a.info.shape[-1]

    @property
    def batch(self) -> Space:
        strides = (x.info.strides[:-2] for x in (self.c, self.a, self.b))
        return Space.of(self.c.info.shape[:-2], *strides)

    @property
    def index(self) -> Index:
        return Index.covering([self.c.info, self.a.info, self.b.info, self.bias or self.c.info])

    def encode(
        self, index: Index, per_split: int | None = None, partial: Argument = NULL
    ) -> tuple[str, Struct]:
        batch_type, batch = self.batch.encode(index)
        activation = f"Activation::k{str(self.activation).title()}"
        bias_step = broadcast_strides(self.bias, self.sizes[1:2])[0] if self.bias else 0
        return instance("Product", cpp_type(self.dtype), batch_type, activation), struct(
            *(Buffer(x.slot) for x in (self.c, self.a, self.b)),
            Buffer(2) if self.bias else NULL,
            partial,
            batch,
            index(*self.sizes, per_split or self.sizes[2]),
            index(*self.c.steps, *self.a.steps, *self.b.steps, bias_step),
        )


def few_rows(call: Call) -> str | None:
    return None if Product.of(call).sizes[0] <= SKINNY_ROWS else f"at most {SKINNY_ROWS} rows"


def source(file: str, kernel: str, *parameters: object) -> Source:
    return Source((Path(__file__).with_name(file),), instance(kernel, *parameters))


def _with_dim(x: TensorInfo, at: int) -> TensorInfo:
    shape, strides = (*x.shape[:at], 1, *x.shape[at:]), (*x.strides[:at], 0, *x.strides[at:])
    return replace(x, shape=shape, strides=strides)


def _flattened(x: TensorInfo, rows: Axis, position: int) -> TensorInfo:
    return replace(
        x, shape=(rows.size, x.shape[-1]), strides=(rows.strides[position], x.strides[-1])
    )
