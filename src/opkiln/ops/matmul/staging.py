"""What the tuned CUDA products do before and after their kernel: repack operands, add up splits."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from opkiln.backends.cuda import pointwise
from opkiln.backends.indexing import Index, Space, ceil_div
from opkiln.backends.pointwise import Loop, Operand
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import NULL, Buffer, Launch, Step, Struct, Work, constant
from opkiln.core.registry import Call
from opkiln.core.tensors import ALIGNMENT, Shape, TensorInfo, dense
from opkiln.ops.matmul.product import Matrices, Product, source

_LINE_BYTES = 128
_THREADS = 256


def is_aligned(x: Matrices, along_inner: bool) -> bool:
    """Whether it runs densely in that direction, in rows that all start on 16 bytes."""
    shape, strides, fastest = x.info.shape, list(x.info.strides), -1 if along_inner else -2
    dense_rows = strides[fastest] == 1 and (strides[-3 - fastest] > 0 or shape[-3 - fastest] == 1)
    strides[fastest] = 0
    starts = (
        step * x.info.dtype.itemsize for size, step in zip(shape, strides, strict=True) if size > 1
    )
    return dense_rows and math.gcd(ALIGNMENT, x.info.misalignment, *starts) == ALIGNMENT


def distinct_shape(info: TensorInfo) -> Shape:
    """Its shape, with a broadcast batch counted once."""
    batch = zip(info.shape[:-2], info.strides[:-2], strict=True)
    return (*(size if step else 1 for size, step in batch), *info.shape[-2:])


def _repacking(packed: Matrices, x: Matrices) -> Launch:
    shape, along = list(distinct_shape(x.info)), -1 if x.runs_along_inner else -2
    strides = [list(packed.info.strides), list(x.info.strides), [0] * len(shape)]
    length, step = shape[along], x.info.strides[along]
    shape[along] = ceil_div(length, 8)
    strides[0][along], strides[1][along], strides[2][along] = 8, 8 * step * (length > 8), 8
    vectors, index = Space.of(shape, *strides), Index.covering([packed.info, x.info])
    kind, argument = vectors.encode(index)
    return Launch(
        source("repack.cu", "matmul_repack", kind),
        (Buffer(packed.slot), Buffer(x.slot), argument, index(length, step)),
        grid=(ceil_div(vectors.count, _THREADS), 1, 1),
        block=(_THREADS, 1, 1),
        early=True,
    )


class Staging:
    """Collects a product's steps and scratch."""

    def __init__(self, call: Call) -> None:
        self.product = Product.of(call)
        self._call = call
        self._steps: list[Step] = []
        self._scratch: list[int] = []

    def align_operands(self) -> None:
        """Tensor cores need aligned rows. A copy costs little beside the product."""
        a, b = self._aligned(self.product.a), self._aligned(self.product.b)
        self.product = replace(self.product, a=a, b=b)

    def _aligned(self, x: Matrices) -> Matrices:
        if is_aligned(x, x.runs_along_inner) or x.info.numel == 0:
            return x
        packed, _ = self._room_for(x, x.info.dtype, 1)
        self._steps.append(_repacking(packed, x))
        return packed

    def split_in_three(self, x: Matrices) -> Matrices:
        """The first of a float32 operand's bfloat16 parts; each matrix's others follow it."""
        packed, parts = self._room_for(x, torch.bfloat16, 3)
        views = [*parts, Operand(x.slot, x.info, False, "float", x.info.strides)]
        loop = Loop(
            Path(__file__).with_name("parts.h"), "SplitInThree", distinct_shape(x.info), views
        )
        self._steps.append(pointwise.vectorized(loop))
        return packed

    def _room_for(
        self, x: Matrices, dtype: torch.dtype, copies: int
    ) -> tuple[Matrices, list[Operand]]:
        """Scratch for copies of each distinct matrix of x, in aligned rows that run as x's do."""
        *batch, outer, inner = distinct_shape(x.info)
        padded = [*batch, copies, outer, inner]
        order = [*range(len(batch) + 1), *((-2, -1) if x.runs_along_inner else (-1, -2))]
        unit = (_LINE_BYTES if padded[order[-1]] > 512 else ALIGNMENT) // dtype.itemsize
        padded[order[-1]] = ceil_div(padded[order[-1]], unit) * unit
        room = dense(padded, dtype, order)
        *steps, between, outer_step, inner_step = room.strides
        strides = (
            *(step * (n > 1) for n, step in zip(batch, steps, strict=True)),
            outer_step,
            inner_step,
        )
        slot = self._reserve(room.nbytes)
        views = [
            Operand(slot, room, True, cpp_type(dtype), strides, i * between) for i in range(copies)
        ]
        return Matrices(slot, TensorInfo(x.info.shape, strides, dtype)), views

    def _reserve(self, nbytes: int) -> int:
        self._scratch.append(nbytes)
        return self._call.scratch(len(self._scratch) - 1).slot

    def work(
        self, wanted_splits: int, depth: int, launch: Callable[[str, Struct, int], Launch]
    ) -> Work:
        """`launch` takes the product's C++ type, its argument and the number of splits."""
        product = self.product
        k, count = product.sizes[2], product.c.info.numel
        per_split = max(1, ceil_div(k, max(1, wanted_splits) * depth)) * depth
        splits = max(1, ceil_div(k, per_split))
        if splits == 1:
            self._steps.append(launch(*product.encode(product.index, per_split, NULL), 1))
            return Work(tuple(self._steps), tuple(self._scratch))
        self._reserve(splits * count * widened(product.dtype).itemsize)
        partial = self._call.scratch(len(self._scratch) - 1)
        kind, argument = product.encode(product.index, per_split, partial)
        width = math.gcd(product.sizes[1], ALIGNMENT // widened(product.dtype).itemsize)
        finish = Launch(
            source("finish.cu", "matmul_finish", width, kind),
            (argument, constant("i", splits)),
            grid=(ceil_div(count // width, _THREADS), 1, 1),
            block=(_THREADS, 1, 1),
            early=True,
        )
        return Work((*self._steps, launch(kind, argument, splits), finish), tuple(self._scratch))
