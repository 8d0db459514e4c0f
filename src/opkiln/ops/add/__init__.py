"""add, of two tensors or of a tensor and a number."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import NUMBERS, dtype_name
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense_like
from opkiln.dispatch import call, declare
from opkiln.dispatch.foreign import is_foreign
from opkiln.ops.common.arguments import broadcast_shape, promoted_dtype
from opkiln.ops.common.gradients import broadcast_terms, sum_to_shape
from opkiln.ops.common.pointwise import SHAPES, on_both, two_tensors, unary_cases


def add(
    a: Tensor,
    b: Tensor | complex,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`a + b`, with PyTorch's broadcasting and type promotion. `b` may be a number."""
    if isinstance(b, Tensor) or is_foreign(b):
        return call(ADD, (a, b), (), (), backend, variant, out)
    if isinstance(b, numpy.generic):
        b = b.item()
    return call(ADD_NUMBER, (a,), (b,), (torch.get_default_dtype(),), backend, variant, out)


def _result(shape: Shape, dtype: torch.dtype, *inputs: TensorInfo) -> TensorInfo:
    if dtype not in NUMBERS:
        raise OpkilnError(f"the result would be {dtype_name(dtype)}; cast to complex64 first")
    return dense_like(shape, dtype, *inputs)


def _gradient(b: Backward) -> list[Tensor | None]:
    """Autograd itself casts each gradient to its input's dtype, if that is of the same kind."""
    (grad,) = b.grads
    return [
        sum_to_shape(b, grad if dtype.is_complex else torch.real(grad), shape) if needed else None
        for shape, dtype, needed in zip(b.shapes, b.dtypes, b.needed, strict=True)
    ]


def _cases(samples: Samples) -> Iterator[Case]:
    for shape in SHAPES:
        yield Case(f"shape {shape}", two_tensors(samples, shape))
    for label, a in samples.layouts(5, 6, 40):
        yield Case(label, (a, samples.random(5, 6, 40)))
    for shapes in [((70, 48), (48,)), ((9, 1), (1, 33)), ((4, 1, 16), (3, 1)), ((), (5, 32))]:
        yield Case(f"broadcast {shapes}", tuple(samples.random(*shape) for shape in shapes))
    yield Case("many dimensions", (samples.random(*(2, 1) * 4), samples.random(*(1, 2) * 4)))
    if samples.dtype.is_floating_point:
        yield Case("NaN and infinity", (samples.non_finite(), samples.non_finite().flip(0)))


def _number_cases(samples: Samples) -> Iterator[Case]:
    number: Any = 3
    if samples.dtype.is_floating_point or samples.dtype.is_complex:
        number = 0.375 - 2j if samples.dtype.is_complex else 0.375
    yield from unary_cases(samples, number, torch.float32)


def _with_row(samples: Samples, shape: Shape) -> tuple[Tensor, Tensor]:
    return samples.random(*shape), samples.random(shape[-1])


ADD = declare(
    Operator(
        "add",
        "(Tensor a, Tensor b) -> Tensor",
        lambda a, b: _result(broadcast_shape(a, b), promoted_dtype(a, b), a, b),
        dtypes=NUMBERS,
        reference=torch.add,
        terms=lambda a, b: Terms(a.abs() + b.abs()),
        gradient=Gradient(
            _gradient, terms=lambda g, *inputs: [broadcast_terms(g.abs(), x) for x in inputs]
        ),
        takes_cpu_scalars=True,
        in_place=True,
        flops_per_element=1,
        cases=_cases,
        workloads=(
            Workload("cuda", (16,), torch.float32, two_tensors),
            Workload("cpu", (16,), torch.float32, two_tensors),
            *on_both(two_tensors, (25_000_000,)),
            Workload("cpu", (2**24,), torch.float32, two_tensors),
            Workload("cuda", (2**27,), torch.bfloat16, two_tensors),
            Workload("cuda", (16384, 8192), torch.bfloat16, _with_row, "+ a row"),
        ),
        peers={"flag_gems": lambda gems, a, b: gems.add(a, b)},
        batching=Batching(broadcasts=True),
    ),
    __name__,
)
# An integer tensor plus a float has PyTorch's default dtype, so that is part of the call.
ADD_NUMBER = declare(
    Operator(
        "add.number",
        "(Tensor a, Scalar b, ScalarType default_dtype) -> Tensor",
        lambda a, b, default: _result(a.shape, promoted_dtype(a, b, default), a),
        dtypes=NUMBERS,
        reference=lambda a, b, _: torch.add(a, b),
        terms=lambda a, b, _: Terms(a.abs() + abs(b)),
        gradient=Gradient(_gradient),
        in_place=True,
        flops_per_element=1,
        cases=_number_cases,
        batching=Batching(),
    ),
    __name__,
)
