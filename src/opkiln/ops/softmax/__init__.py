"""softmax."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike, checked_dim
from opkiln.ops.common.double_backward import by_autograd
from opkiln.ops.common.pointwise import one_tensor


def softmax(
    x: Tensor,
    /,
    dim: int = -1,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`exp(x) / sum(exp(x))` along `dim`. As in PyTorch, a row of only -inf gives NaN."""
    return call(SOFTMAX, (x,), (), (dim,), backend, variant, out)


def _infer(x: TensorInfo, dim: int) -> TensorInfo:
    checked_dim(dim, x)
    return dense(x.shape, x.dtype)


def _infer_grad(grad: TensorInfo, y: TensorInfo, dim: int) -> TensorInfo:
    check_alike(grad, y)
    return _infer(y, dim)


def _terms(x: Tensor, dim: int) -> Terms:
    # Rounding x - max costs a relative error in proportion to it, which is about -log(y).
    y = torch.softmax(x, dim)
    return Terms(y - torch.xlogy(y, y) / 8, x.shape[dim] if x.dim() else 1)


def _gradient_terms(g: Tensor, x: Tensor, dim: int) -> list[Terms]:
    y, forward = torch.softmax(x, dim), _terms(x, dim)
    spread = g.abs() + (g.abs() * y).sum(dim, keepdim=True)
    return [Terms(2 * forward.size * spread, forward.number, stored=y * spread)]


def _cases(samples: Samples) -> Iterator[Case]:
    for shape in [(), (0, 5), (5, 0), (3, 1), (300, 5), (9, 96), (5, 1031), (3, 4096), (2, 40001)]:
        yield Case(f"shape {shape}", (samples.random(*shape, scale=3.0), -1))
    for shape, dim in [((3, 40, 64), 1), ((5, 33), 0), ((3000, 4), 0)]:
        yield Case(f"shape {shape}, dim {dim}", (samples.random(*shape, scale=3.0), dim))
    for label, x in samples.layouts(3, 4, 96):
        yield Case(label, (x, -1))
    yield Case("far from zero", (samples.random(9, 96) + 1000, -1))
    yield Case("extremes", (samples.extremes()[: 4 * 96].view(4, 96), -1))
    for length, dim in [(23, -1), (96, -1), (40001, -1), (3000, 0)]:
        x = samples.random(7, length)
        x[0, :-3] = x[1, ::2] = x[2] = -math.inf
        x[3, -1], x[4, 0], x[5] = math.nan, math.inf, torch.finfo(samples.dtype).min
        x[6, -1] = 30  # the last element holds nearly all of the sum
        yield Case(f"masks and NaN in {length}", (x if dim else x.T.contiguous(), dim))


_ROWS = one_tensor(-1)
SOFTMAX = declare(
    Operator(
        "softmax",
        "(Tensor x, int dim) -> Tensor",
        _infer,
        reference=torch.softmax,
        terms=_terms,
        gradient=Gradient(
            lambda b: [b.run(SOFTMAX_GRAD, *b.grads, *b.saved, *b.attributes)],
            saves=("out",),
            terms=_gradient_terms,
        ),
        in_place=True,
        autocast="float32",
        flops_per_element=5,
        cases=_cases,
        workloads=(
            Workload("cuda", (32768, 4096), torch.bfloat16, _ROWS),
            Workload("cuda", (32768, 4096), torch.bfloat16, _ROWS, backward=True),
            Workload("cuda", (2048, 131072), torch.bfloat16, _ROWS),
            Workload("cuda", (1024, 131072), torch.float32, _ROWS),
            Workload("cuda", (1, 500000), torch.float32, _ROWS),
            Workload("cpu", (4096, 4096), torch.float32, _ROWS),
            Workload("cpu", (4096, 4096), torch.float32, _ROWS, backward=True),
            Workload("bang", (512, 4096), torch.float32, _ROWS),
            Workload("bang", (16384, 100), torch.float16, _ROWS),
            Workload("bang", (24, 100_000), torch.float32, _ROWS),
            Workload("bang", (3, 1_000_000), torch.float32, _ROWS),
        ),
        peers={
            "flag_gems": lambda gems, x, dim: gems.softmax(x, dim),
            "liger_kernel.ops.softmax": lambda liger, x, dim: liger.LigerSoftmaxFunction.apply(x),
        },
        batching=Batching(dims=("dim",), least_rank=1),
        autocast_as="softmax.int",
    ),
    __name__,
)
SOFTMAX_GRAD: Operator = declare(
    Operator(
        "softmax_grad",
        "(Tensor grad, Tensor y, int dim) -> Tensor",
        _infer_grad,
        gradient=by_autograd(lambda grad, y, dim: y * (grad - (grad * y).sum(dim, keepdim=True))),
        batching=Batching(dims=("dim",), least_rank=1),
    ),
    __name__,
)
