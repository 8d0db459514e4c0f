"""sum and amax, over any set of dimensions."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import NUMBERS, REALS, widened
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike, checked_dim, integers
from opkiln.ops.common.pointwise import like_input, one_tensor
from opkiln.ops.reduce.reduction import reduced_dims, sum_dtype


def sum(
    x: Tensor,
    /,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, or over everything, with the same bits on every run.

    16-bit floats add up in float32, and integers give int64.
    """
    dims = () if dim is None else integers("sum", "dim", dim)
    return call(SUM, (x,), (), (dims, keepdim), backend, variant, out)


def amax(
    x: Tensor,
    /,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The largest element over `dim`, or over everything. NaN wins, and ties share the gradient."""
    dims = () if dim is None else integers("amax", "dim", dim)
    return call(AMAX, (x,), (), (dims, keepdim), backend, variant, out)


def _result_shape(x: TensorInfo, dims: Shape, keepdim: bool) -> Shape:
    if len({checked_dim(dim, x) for dim in dims}) < len(dims):
        raise OpkilnError(f"dim {dims} names a dimension of shape {x.shape} more than once")
    reduced = reduced_dims(x.rank, dims)
    sizes = enumerate(x.shape)
    return tuple(
        1 if dim in reduced else size for dim, size in sizes if keepdim or dim not in reduced
    )


def _kept_as_ones(result: Tensor, shape: Shape, dims: Shape, keepdim: bool) -> Tensor:
    """Return a view of a reduction's result that broadcasts against its input."""
    for dim in () if keepdim else reduced_dims(len(shape), dims):
        result = result.unsqueeze(dim)
    return result


def _sum_gradient(b: Backward) -> list[Tensor]:
    (grad,), (shape,) = b.grads, b.shapes
    return [_kept_as_ones(grad, shape, *b.attributes).expand(shape)]


def _infer_amax(x: TensorInfo, dims: Shape, keepdim: bool) -> TensorInfo:
    shape = _result_shape(x, dims, keepdim)
    for dim in reduced_dims(x.rank, dims):
        if x.shape[dim] == 0:
            raise OpkilnError(f"dim {dim} of shape {x.shape} is empty, so it has no maximum")
    return dense(shape, x.dtype)


def _infer_ties(x: TensorInfo, peaks: TensorInfo, dims: Shape, keepdim: bool) -> TensorInfo:
    check_alike(peaks, _infer_amax(x, dims, keepdim))
    return dense(peaks.shape, widened(x.dtype))


def _amax_gradient(b: Backward) -> list[Tensor]:
    (grad,), (x, peaks), (shape,) = b.grads, b.saved, b.shapes
    ties = b.run(AMAX_TIES, x, peaks, *b.attributes)
    spread = (_kept_as_ones(each, shape, *b.attributes) for each in (peaks, grad, ties))
    return [b.run(AMAX_GRAD, x, *spread)]


def _sum_terms(x: Tensor, dims: Shape, keepdim: bool) -> Terms:
    number = math.prod(x.shape[dim] for dim in reduced_dims(x.dim(), dims))
    return Terms(torch.sum(x.abs(), dims, keepdim), number)


def _shape_cases(samples: Samples) -> Iterator[Case]:
    for shape, dims in [
        ((), ()),
        ((0, 5), (1,)),
        ((1,), (0,)),
        ((300, 5), (-1,)),
        ((9, 1031), (1,)),
        ((4096,), ()),
        ((70, 48), (0,)),
        ((1031, 3), (0,)),
        ((3, 40, 33), (1,)),
        ((6, 5, 32), (0, 2)),
        ((2, 3, 4, 5, 6), (3, 0)),
        ((7, 1), (1,)),
    ]:
        yield Case(f"shape {shape}, dim {dims}", (samples.random(*shape), dims, len(shape) == 3))
    for label, x in samples.layouts(5, 6, 40):
        yield Case(f"{label}, all", (x, (), False))
        yield Case(f"{label}, dim 1", (x, (1,), False))


def spiked(samples: Samples, *shape: int) -> Tensor:
    """Make sparse small integers, with spikes at the ends and at tile edges of the first dimension.

    Every partial sum is exact, and each total fits in 8 bits, so no dropped element can hide.
    """
    x = torch.zeros(shape, device=samples.device)
    edges = [edge for power in range(5, 20) for edge in (2**power - 1, 2**power)]
    x[[edge for edge in edges if edge < shape[0]]] = 1
    x[:: shape[0] // 97 + 1] += 1
    x[0] += 16
    x[-1] += 32
    return x.to(samples.dtype)


def _sum_cases(samples: Samples) -> Iterator[Case]:
    yield from _shape_cases(samples)
    yield Case("nothing to add", (samples.random(3, 0), (1,), False))
    for label, x, dim in [
        ("one long row", spiked(samples, 300_001), 0),
        ("long rows", spiked(samples, 70_001, 3).T.contiguous(), 1),
        ("long columns", spiked(samples, 20_001, 16), 0),
    ]:
        yield Case(label, (x, (dim,), False), exact=True)
    if samples.dtype.is_floating_point:
        yield Case("NaN and infinity", (samples.non_finite().view(19, 7), (0,), False))
        swing = torch.tensor([64.0, -60.0], dtype=samples.dtype, device=samples.device)
        x = swing.repeat_interleave(4096).repeat(3, 1)
        yield Case("partial sums past float16", (x, (1,), False), exact=True)


def _amax_cases(samples: Samples) -> Iterator[Case]:
    yield from _shape_cases(samples)
    for label, x, dim in [
        ("the peak last in one long row", spiked(samples, 300_001), 0),
        ("the peak first in long rows", spiked(samples, 70_001, 3).T.flip(1), 1),
        ("ties in long columns", spiked(samples.of(torch.float32), 20_001, 16).clamp(max=1), 0),
    ]:
        yield Case(label, (x.to(samples.dtype).contiguous(), (dim,), False))
    if samples.dtype.is_signed:
        x = (-1 - spiked(samples.of(torch.float32), 1031, 5)).to(samples.dtype)
        yield Case("all negative", (x, (0,), True))
    if samples.dtype.is_floating_point:
        yield Case("NaN and infinity, down", (samples.non_finite().view(19, 7), (0,), False))
        x = samples.random(4, 1031)
        x[0, 0] = x[1, 517] = x[2, -1] = math.nan
        x[3] = -math.inf
        yield Case("NaN and infinity, along", (x, (1,), False))


def _workloads() -> tuple[Workload, ...]:
    everything, down = one_tensor((), False), one_tensor((0,), False)
    return (
        Workload("cuda", (2**27,), torch.float32, everything),
        Workload("cuda", (32768, 8192), torch.bfloat16, down, "dim 0"),
        Workload("cpu", (2**24,), torch.float32, everything),
        Workload("cpu", (2048, 2048), torch.float32, down, "dim 0"),
        Workload("bang", (2**22,), torch.float32, everything),
        Workload("bang", (4096, 512), torch.float32, down, "dim 0"),
    )


SUM = declare(
    Operator(
        "sum",
        "(Tensor x, int[] dim, bool keepdim) -> Tensor",
        lambda x, dims, keepdim: dense(_result_shape(x, dims, keepdim), sum_dtype(x.dtype)),
        dtypes=NUMBERS,
        reference=torch.sum,
        terms=_sum_terms,
        gradient=Gradient(_sum_gradient),
        autocast="float32",
        flops_per_element=1,
        cases=_sum_cases,
        workloads=_workloads(),
        peers={
            "flag_gems": lambda gems, x, dims, keepdim: (
                gems.sum_dim(x, list(dims), keepdim) if dims else gems.sum(x)
            )
        },
        batching=Batching(dims=("dim",), least_rank=1),
        autocast_as="sum.dim_IntList",
    ),
    __name__,
)
AMAX = declare(
    Operator(
        "amax",
        "(Tensor x, int[] dim, bool keepdim) -> Tensor",
        _infer_amax,
        dtypes=REALS,
        reference=torch.amax,
        terms=lambda *_: Terms(),
        gradient=Gradient(_amax_gradient, saves=("x", "out")),
        flops_per_element=1,
        cases=_amax_cases,
        workloads=_workloads(),
        batching=Batching(dims=("dim",), least_rank=1),
    ),
    __name__,
)
AMAX_TIES: Operator = declare(
    Operator(
        "amax_grad.ties", "(Tensor x, Tensor peaks, int[] dim, bool keepdim) -> Tensor", _infer_ties
    ),
    __name__,
)
AMAX_GRAD: Operator = declare(
    Operator(
        "amax_grad", "(Tensor x, Tensor peaks, Tensor grad, Tensor ties) -> Tensor", like_input
    ),
    __name__,
)
REDUCTIONS = (SUM, AMAX, AMAX_TIES)
