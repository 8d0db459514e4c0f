"""See a call as rows along its dimension. This builds the struct in rows.h."""

from dataclasses import dataclass

from opkiln.backends.indexing import Index, Space
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Struct, instance, struct
from opkiln.core.registry import Call
from opkiln.core.tensors import TensorInfo
from opkiln.ops.arguments import at_least_1d


@dataclass(frozen=True)
class Rows:
    tensors: tuple[TensorInfo, ...]  # the output, then the inputs
    space: Space
    length: int
    steps: tuple[int, ...]

    @staticmethod
    def of(call: Call) -> "Rows":
        tensors = tuple(map(at_least_1d, call.outputs + call.inputs))
        shape, (dim,) = list(tensors[0].shape), call.options
        length, shape[dim] = shape[dim], 1
        space = Space.of(shape, *(info.strides for info in tensors))
        steps = tuple(info.strides[dim] if length > 1 else 1 for info in tensors)
        return Rows(tensors, space, length, steps)

    @property
    def is_gradient(self) -> bool:
        return len(self.tensors) == 3

    @property
    def itemsize(self) -> int:
        return self.tensors[0].dtype.itemsize

    @property
    def lie_side_by_side(self) -> bool:
        """Whether neighbouring rows are closer in memory than a row's own elements are."""
        return self.space.count > 1 and self.space.inner.strides[0] < self.steps[0]

    def encode(self, index: Index, space: Space | None = None) -> tuple[str, Struct]:
        space_type, space_argument = (space or self.space).encode(index)
        num_inputs = len(self.tensors) - 1
        slots = map(Buffer, [num_inputs, *range(num_inputs)])
        kind = instance("Rows", cpp_type(self.tensors[0].dtype), len(self.tensors), space_type)
        return kind, struct(*slots, space_argument, index(self.length, *self.steps))
