"""What it takes to declare an operator and its kernels. docs/writing-operators.md shows how."""

from collections.abc import Callable, Iterable, Sequence

from opkiln.backends.bang import pointwise as _bang
from opkiln.backends.bang import steps as _bang_steps
from opkiln.backends.cpu import pointwise as _cpu
from opkiln.backends.cuda import pointwise as _cuda
from opkiln.backends.pointwise import Loop as _Loop
from opkiln.backends.pointwise import Operand as View
from opkiln.backends.pointwise import moving as _moving
from opkiln.backends.pointwise import operands as _operands
from opkiln.backends.triton import pointwise as _triton
from opkiln.backends.triton.steps import Function as TritonFunction
from opkiln.backends.triton.steps import TritonSteps
from opkiln.backends.triton.steps import variant as triton_variant
from opkiln.core.call import Call
from opkiln.core.contract import Backward, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Fill, Launch, Scalar, Source, Work, constant, instance, struct
from opkiln.core.registry import Variant
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape as _Shape
from opkiln.core.tensors import TensorInfo, dense, dense_like
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import checked_dim
from opkiln.ops.common.pointwise import unary_cases
from opkiln.ops.common.pointwise_variants import elementwise

__all__ = [
    "Backward",
    "Buffer",
    "Call",
    "Case",
    "Fill",
    "Gradient",
    "Launch",
    "Operator",
    "Samples",
    "Scalar",
    "Source",
    "TensorInfo",
    "Terms",
    "TritonFunction",
    "TritonSteps",
    "Variant",
    "View",
    "Work",
    "Workload",
    "call",
    "checked_dim",
    "constant",
    "copying",
    "cpp_type",
    "declare",
    "dense",
    "dense_like",
    "elementwise",
    "instance",
    "struct",
    "triton_variant",
    "unary_cases",
]


def copying(
    describe: Callable[[Call, Sequence[View]], Iterable[tuple[_Shape, View, View]]],
) -> dict[str, list[Variant]]:
    """Make the variants for `declare`, for an operator that only moves data.

    `describe` gets a view of each output and then of each input, and yields (shape, to, from).
    `View.from_index(dim, index)` moves a view's start, and `View.stepping(dim, step)` its stride.
    """

    def loops(call: Call) -> list[_Loop]:
        copies = describe(call, _operands(call, bits=True))
        return [_moving(shape, to, source) for shape, to, source in copies if all(shape)]

    def in_triton(steps: TritonSteps) -> None:
        for loop in loops(steps.call):
            _triton.copy(steps, loop)

    def in_bang(steps: _bang_steps.BangSteps) -> None:
        for loop in loops(steps.call):
            _bang.copy(steps, loop)

    return {
        "cuda": [Variant("vectorized", lambda c: Work(tuple(map(_cuda.vectorized, loops(c)))))],
        "cpu": [Variant("simd", lambda c: Work(tuple(map(_cpu.simd, loops(c)))))],
        "triton": _triton.variants(in_triton),
        "bang": [_bang_steps.variant("pipelined", in_bang, dtypes=None)],
    }
