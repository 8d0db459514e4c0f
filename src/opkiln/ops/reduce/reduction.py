"""See a call as kept and reduced dimensions. This builds the struct in reduction.h."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from opkiln.backends.indexing import Axis, Index, Space
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Buffer, Launch, Struct, Work, instance, struct
from opkiln.core.registry import Call
from opkiln.core.tensors import Shape


def reduced_dims(rank: int, dims: Shape) -> Shape:
    """Counted from the front, in order. As in PyTorch, none at all means every one."""
    return tuple(sorted(dim % rank for dim in dims)) if dims and rank else tuple(range(rank))


def sum_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.int64


@dataclass(frozen=True)
class Reduction:
    combiner: str
    y: Buffer
    y_dtype: torch.dtype
    x: Buffer
    x_dtype: torch.dtype
    x_misalignment: int  # in elements
    kept: Space  # strides of y, then of x; in x's memory order
    reduced: Space
    index: Index
    part_step: int = 0

    @staticmethod
    def of(call: Call, combiner: str) -> "Reduction":
        (x,), (y,), (dims, keepdim) = call.inputs, call.outputs, call.options
        reduced = reduced_dims(x.rank, dims)
        kept = [dim for dim in range(x.rank) if dim not in reduced]
        y_strides = [y.strides[dim] for dim in kept] if keepdim else y.strides

        def of_x(chosen: Shape | list[int]) -> tuple[list[int], list[int]]:
            return [x.shape[dim] for dim in chosen], [x.strides[dim] for dim in chosen]

        kept_shape, kept_strides = of_x(kept)
        return Reduction(
            combiner,
            call.output(),
            y.dtype,
            Buffer(0),
            x.dtype,
            x.misalignment // x.dtype.itemsize,
            Space.of(kept_shape, y_strides, kept_strides, by=1),
            Space.of(*of_x(reduced)) if x.numel else Space((Axis(0, (1,)),)),
            Index.covering([x, y]),
        )

    @property
    def value_dtype(self) -> torch.dtype:
        return widened(self.y_dtype)

    @property
    def results_lie_side_by_side(self) -> bool:
        """Whether memory runs fastest across results, rather than along one result's terms."""
        across, along = self.kept.inner.strides[1], self.reduced.inner.strides[0]
        return (
            self.kept.count > 1
            and across > 0
            and (self.reduced.count == 1 or not 0 < along < across)
        )

    def encode(self, kept: Space, reduced: Space) -> tuple[str, Struct]:
        """The C++ type and the argument, with the two spaces as the kernel walks them."""
        kept_type, kept_argument = kept.encode(self.index)
        reduced_type, reduced_argument = reduced.encode(self.index)
        combiner = instance(self.combiner, cpp_type(self.value_dtype))
        types = (cpp_type(self.y_dtype), cpp_type(self.x_dtype), kept_type, reduced_type)
        argument = struct(
            self.y, self.x, kept_argument, reduced_argument, self.index(self.part_step)
        )
        return instance("Reduction", combiner, *types), argument

    def in_parts(
        self,
        parts: int,
        scratch: Buffer,
        first: Callable[["Reduction", int], Launch],
        second: Callable[["Reduction"], Launch],
    ) -> Work:
        """`first` reduces each part into scratch, and `second` the parts in a fixed order."""
        if parts == 1:
            return Work((first(self, 1),))
        into, out_of, count = [], [], 1
        for size, (y_stride, x_stride) in self.kept.axes:
            into.append(Axis(size, (count, x_stride)))
            out_of.append(Axis(size, (y_stride, count)))
            count *= size
        dtype = self.value_dtype
        partial = replace(self, y=scratch, y_dtype=dtype, kept=Space(tuple(into)), part_step=count)
        final = replace(
            self,
            x=scratch,
            x_dtype=dtype,
            x_misalignment=0,
            kept=Space(tuple(out_of)),
            reduced=Space((Axis(parts, (count,)),)),
        )
        return Work((first(partial, parts), second(final)), (count * parts * dtype.itemsize,))
