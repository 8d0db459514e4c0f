"""What the tuned CUDA products do before and after their kernel: repack operands, add up splits."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from opkiln.backends.cuda import pointwise
from opkiln.backends.indexing import Index, Space, ceil_div, common_power_of_two
from opkiln.backends.pointwise import Loop, Operand, moving
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import NULL, Argument, Buffer, Launch, Struct, constant
from opkiln.core.tensors import ALIGNMENT, CACHE_LINE, TensorInfo, dense
from opkiln.ops.matmul.product import Matrices, Product, distinct_shape, is_aligned

_source = sources_beside(__file__)
_THREADS = 256
_LEAST_PER_SPLIT = 256


def _repacking(packed: Matrices, x: Matrices) -> Launch:
    shape, along = list(distinct_shape(x.info)), -1 if x.is_k_major else -2
    strides = [list(packed.info.strides), list(x.info.strides), [0] * len(shape)]
    length, step = shape[along], x.info.strides[along]
    shape[along] = ceil_div(length, 8)
    strides[0][along], strides[1][along], strides[2][along] = 8, 8 * step * (length > 8), 8
    vectors, index = Space.of(shape, *strides), Index.covering([packed.info, x.info])
    kind, argument = vectors.encode(index)
    return Launch(
        _source("repack.cu", "matmul_repack", kind),
        (Buffer(packed.slot), Buffer(x.slot), argument, index(length, step)),
        grid=(ceil_div(vectors.count, _THREADS), 1, 1),
        block=(_THREADS, 1, 1),
        early=True,
    )


class GemmBuilder(PlanBuilder):
    """Builds the plan of a tuned product, with the launches before and after its main kernel."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.product = Product.of(call)

    def tile(self, height: int, width: int, band: int = 8) -> int:
        """Cut the product into tiles, and return their number."""
        self.product = self.product.tiled(height, width, band)
        return self.product.tiles(height, width)

    def align_operands(self) -> None:
        """TMA and cp.async need aligned rows. A copy costs little beside a large product."""
        a, b = self.aligned(self.product.a), self.aligned(self.product.b)
        self.product = replace(self.product, a=a, b=b)

    def aligned(self, x: Matrices) -> Matrices:
        return x if is_aligned(x, x.is_k_major) or x.info.numel == 0 else self.repacked(x)

    def repacked(self, x: Matrices) -> Matrices:
        """Copy an operand to aligned rows. Long ones start on cache lines."""
        packed, (view,) = self._room_for(x, x.info.dtype, 1)
        if x.info.dtype.itemsize == 2:
            self.add(_repacking(packed, x))
        else:
            source = Operand(x.slot, x.info, False, view.cpp, x.info.strides)
            self.add(pointwise.vectorized(moving(distinct_shape(x.info), view, source)))
        return packed

    def split_in_three(self, x: Matrices) -> Matrices:
        """Split a float32 operand into bfloat16 parts, and return the first of each matrix."""
        packed, parts = self._room_for(x, torch.bfloat16, 3)
        views = [*parts, Operand(x.slot, x.info, False, "float", x.info.strides)]
        loop = Loop(
            Path(__file__).with_name("bf16x3_parts.h"),
            "SplitInThree",
            distinct_shape(x.info),
            views,
        )
        self.add(pointwise.vectorized(loop))
        return packed

    def _room_for(
        self, x: Matrices, dtype: torch.dtype, copies: int
    ) -> tuple[Matrices, list[Operand]]:
        """Reserve copies of each distinct matrix of x, in aligned rows that run as x's do."""
        *batch, outer, inner = distinct_shape(x.info)
        padded = [*batch, copies, outer, inner]
        order = [*range(len(batch) + 1), *((-2, -1) if x.is_k_major else (-1, -2))]
        unit = (CACHE_LINE if padded[order[-1]] > 512 else ALIGNMENT) // dtype.itemsize
        padded[order[-1]] = ceil_div(padded[order[-1]], unit) * unit
        room = dense(padded, dtype, order)
        *steps, between, outer_step, inner_step = room.strides
        strides = (
            *(step * (n > 1) for n, step in zip(batch, steps, strict=True)),
            outer_step,
            inner_step,
        )
        slot = self.reserve(room.numel, dtype).slot
        views = [
            Operand(slot, room, True, cpp_type(dtype), strides, i * between) for i in range(copies)
        ]
        return Matrices(slot, TensorInfo(x.info.shape, strides, dtype)), views

    def splits_to_fill(self, tiles: int) -> int:
        """Return how many splits of k give each SM two blocks, as far as k is long enough."""
        sms = self.call.target.processors
        return min(2 * sms // tiles, self.product.sizes[2] // _LEAST_PER_SPLIT)

    def add_split_k(
        self,
        wanted_splits: int,
        depth: int,
        launch: Callable[[str, Struct, int], Launch],
        adds_up: bool = False,
    ) -> None:
        """Add the main kernel, with k split into multiples of `depth`, and the sum of the splits.

        `launch` takes the product's C++ type, its argument and the number of splits. With
        `adds_up`, its kernel takes the sum itself.
        """
        product = self.product
        k, count = product.sizes[2], product.c.info.numel
        per_split = max(1, ceil_div(k, max(1, wanted_splits) * depth)) * depth
        splits = max(1, ceil_div(k, per_split))
        leaves_partials = splits > 1 and not adds_up
        partial: Argument = Buffer(product.c.slot) if product.is_widened else NULL
        if leaves_partials:
            partial = self.reserve(splits * count, widened(product.dtype))
        kind, argument = product.encode(product.index, per_split, partial)
        self.add(launch(kind, argument, splits))
        if leaves_partials:
            product = product.transposed() if product.is_transposed else product
            kind, argument = product.encode(product.index, per_split, partial, product.c.info.dtype)
            width = common_power_of_two(
                ALIGNMENT // widened(product.dtype).itemsize, product.sizes[1]
            )
            add_splits = Launch(
                _source("split_k.cu", "matmul_add_splits", width, kind),
                (argument, constant("i", splits)),
                grid=(ceil_div(count // width, _THREADS), 1, 1),
                block=(_THREADS, 1, 1),
                early=True,
            )
            self.add(add_splits)
