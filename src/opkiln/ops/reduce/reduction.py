"""See a call as kept and reduced dimensions. This builds the struct in reduction.h."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from opkiln.backends.indexing import Axis, Index, Space
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Buffer, Launch, Struct, instance, struct
from opkiln.core.tensors import Shape

_COMBINERS = {"sum": "Sum", "amax": "Max", "amax_grad.ties": "Ties"}


def reduced_dims(rank: int, dims: Shape) -> Shape:
    """Count the dimensions from the front, in order. As in PyTorch, none means all of them."""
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
    kept: Space  # strides of y, x and the peaks; in x's memory order
    reduced: Space
    index: Index
    x_misalignment: int = 0  # in elements
    part_step: int = 0
    peaks: Buffer | None = None  # what the combiner "Ties" compares with

    @staticmethod
    def of(call: Call) -> "Reduction":
        x, y = call.tensor("x"), call.tensor("out")
        dims, keepdim = call.option("dim"), call.option("keepdim")
        peaks = call.tensor("peaks") if call.has("peaks") else y
        reduced = reduced_dims(x.rank, dims)
        kept = [dim for dim in range(x.rank) if dim not in reduced]

        def at(dims: Shape | list[int], values: Shape) -> list[int]:
            return [values[dim] for dim in dims]

        y_strides, peak_strides = (
            at(kept, info.strides) if keepdim else info.strides for info in (y, peaks)
        )
        terms = Space.of(at(reduced, x.shape), at(reduced, x.strides))
        return Reduction(
            _COMBINERS[call.op.name],
            call.output(),
            torch.uint8 if y.dtype == torch.bool else y.dtype,
            Buffer(call.slot("x")),
            torch.uint8 if x.dtype == torch.bool else x.dtype,
            Space.of(at(kept, x.shape), y_strides, at(kept, x.strides), peak_strides, by=1),
            terms if x.numel else Space((Axis(0, (1,)),)),
            Index.covering(call.tensors),
            x.misalignment // x.dtype.itemsize,
            peaks=Buffer(call.slot("peaks")) if call.has("peaks") else None,
        )

    @property
    def value_dtype(self) -> torch.dtype:
        return widened(self.y_dtype)

    @property
    def results_lie_side_by_side(self) -> bool:
        """Whether memory runs fastest across results, rather than along one result's terms."""
        across, along = self.kept.inner.strides[1], self.reduced.inner.strides[0]
        runs_along = self.reduced.count > 1 and 0 < along < across
        return self.kept.count > 1 and across > 0 and not runs_along

    def encode(self, kept: Space, reduced: Space) -> tuple[str, Struct]:
        """Return the C++ type and the argument, with the two spaces as the kernel walks them."""
        kept_type, kept_argument = kept.encode(self.index)
        reduced_type, reduced_argument = reduced.encode(self.index)
        combiner = instance(self.combiner, cpp_type(self.value_dtype))
        types = (cpp_type(self.y_dtype), cpp_type(self.x_dtype), kept_type, reduced_type)
        pointers = (self.y, self.x, self.peaks or self.x)
        argument = struct(*pointers, kept_argument, reduced_argument, self.index(self.part_step))
        return instance("Reduction", combiner, *types), argument

    def add_in_parts(
        self, plan: PlanBuilder, parts: int, launch: Callable[["Reduction", int], Launch]
    ) -> None:
        """Reduce each part into scratch, and then the parts, in a fixed order."""
        if parts == 1:
            return plan.add(launch(self, 1))
        into, out_of, count = [], [], 1
        for size, (y_stride, x_stride, peak_stride) in self.kept.axes:
            into.append(Axis(size, (count, x_stride, peak_stride)))
            out_of.append(Axis(size, (y_stride, count, 0)))
            count *= size
        dtype = self.value_dtype
        scratch = plan.reserve(count * parts, dtype)
        partial = replace(self, y=scratch, y_dtype=dtype, kept=Space(tuple(into)), part_step=count)
        combiner = "Sum" if self.combiner == "Ties" else self.combiner
        spaces = Space(tuple(out_of)), Space((Axis(parts, (count,)),))
        final = Reduction(combiner, self.y, self.y_dtype, scratch, dtype, *spaces, self.index)
        plan.add(launch(partial, parts), launch(final, 1))


def sum_of_parts(
    y: Buffer, dtype: torch.dtype, scratch: Buffer, parts: int, count: int
) -> Reduction:
    """Describe the sum of `parts` dense arrays of `count` wide values, for other operators."""
    spaces = Space((Axis(count, (1, 1, 0)),)), Space((Axis(parts, (count,)),))
    return Reduction("Sum", y, dtype, scratch, widened(dtype), *spaces, Index(64))


def slots_of(call: Call) -> list[int]:
    """Return the slots of y, x and any peaks."""
    return [call.slot(name) for name in ("out", "x", "peaks") if call.has(name)]
