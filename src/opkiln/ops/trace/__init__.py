"""trace: the sums of diagonals. One index functor, in diagonals.h, serves the CPU and the GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import COMPLEX, FLOATS, NUMBERS
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike, checked_dim
from opkiln.ops.common.pointwise import one_tensor
from opkiln.ops.reduce.reduction import sum_dtype


def trace(
    x: Tensor,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum of `x[i, i + offset]` over two axes, as `numpy.trace`. Integers give int64."""
    return call(TRACE, (x,), (), (offset, axis1, axis2), backend, variant, out)


def _infer(x: TensorInfo, offset: int, axis1: int, axis2: int) -> TensorInfo:
    if x.rank < 2:
        raise OpkilnError(f"x needs at least 2 dimensions, got shape {x.shape}")
    axes = {checked_dim(axis1, x), checked_dim(axis2, x)}
    if len(axes) == 1:
        raise OpkilnError(
            f"axis1={axis1} and axis2={axis2} are the same dimension of shape {x.shape}; "
            "they must differ"
        )
    return dense([size for dim, size in enumerate(x.shape) if dim not in axes], sum_dtype(x.dtype))


def _infer_grad(grad: TensorInfo, shape: Shape, *options: int) -> TensorInfo:
    result = dense(shape, grad.dtype)
    check_alike(grad, _infer(result, *options))
    return result


def _terms(x: Tensor, *options: int) -> Terms:
    diagonal = torch.diagonal(x, *options)
    return Terms(diagonal.abs().sum(-1), diagonal.shape[-1])


def _cost(backward: bool, x: Tensor, *options: int) -> tuple[int, int] | None:
    """Memory moves in pieces of 64 bytes, and each element of a diagonal needs one of its own."""
    count = torch.diagonal(x, *options).numel()
    return None if backward else (min(64 * count, x.nbytes), count)


def _cases(samples: Samples) -> Iterator[Case]:
    for shape, *options in [
        ((0, 4, 3), 0, 1, 2),
        ((0, 4, 3), 0, 0, 1),
        ((1, 1), 0, 0, 1),
        ((70, 9, 11), 0, 1, 2),
        ((300, 290), 7, 0, 1),
        ((40, 3, 37, 5), -4, -2, 0),
        ((4, 3, 6), -9, -1, 0),
        ((4, 3, 6), 3, 0, 1),
    ]:
        yield Case(f"shape {shape}, {options}", (samples.random(*shape), *options))
    for label, x in samples.layouts(5, 36, 40):
        yield Case(label, (x, 1, 1, 2))
    if samples.dtype.is_floating_point:
        x = torch.full((9, 9), torch.nan, dtype=samples.dtype, device=samples.device)
        yield Case("NaN off the diagonal", (x.fill_diagonal_(2), 0, 0, 1), exact=True)


TRACE = declare(
    Operator(
        "trace",
        "(Tensor x, int offset, int axis1, int axis2) -> Tensor",
        _infer,
        dtypes=NUMBERS,
        reference=lambda x, *options: torch.diagonal(x, *options).sum(-1),
        terms=_terms,
        gradient=Gradient(lambda b: [b.run(TRACE_GRAD, *b.grads, *b.shapes, *b.attributes)]),
        cost=_cost,
        cases=_cases,
        workloads=(
            Workload("cuda", (4096, 128, 128), torch.float32, one_tensor(0, -2, -1), "last axes"),
            Workload("cpu", (512, 64, 64), torch.float32, one_tensor(0, -2, -1), "last axes"),
        ),
        batching=Batching(dims=("axis1", "axis2")),
        autocast="float32",
        autocast_as="trace",
    ),
    __name__,
)
TRACE_GRAD: Operator = declare(
    Operator(
        "trace_grad",
        "(Tensor grad, SymInt[] shape, int offset, int axis1, int axis2) -> Tensor",
        _infer_grad,
        dtypes=(*FLOATS, *COMPLEX),
    ),
    __name__,
)
