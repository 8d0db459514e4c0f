"""cumsum. Its gradient is the same scan, run from the other end."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import REALS
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import checked_dim
from opkiln.ops.common.pointwise import one_tensor
from opkiln.ops.reduce import spiked
from opkiln.ops.reduce.reduction import sum_dtype


def cumsum(
    x: Tensor,
    /,
    dim: int,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The running sum along `dim`, with the same bits on every run. Integers give int64."""
    return call(CUMSUM, (x,), (), (dim,), backend, variant, out)


def _infer(x: TensorInfo, dim: int) -> TensorInfo:
    checked_dim(dim, x)
    return dense(x.shape, sum_dtype(x.dtype))


def _terms(x: Tensor, dim: int) -> Terms:
    return Terms(x.abs().cumsum(dim), x.shape[dim] if x.dim() else 1)


def _gradient_terms(g: Tensor, x: Tensor, dim: int) -> list[Terms]:
    size, number, _ = _terms(g.flip(dim), dim)
    assert isinstance(size, Tensor)
    return [Terms(size.flip(dim), number)]


def _cases(samples: Samples) -> Iterator[Case]:
    for shape in [(), (2, 0, 6), (3, 1), (300, 5), (9, 96), (5, 1031), (2, 4096)]:
        yield Case(f"shape {shape}", (samples.random(*shape), -1))
    for shape, dim in [((3, 40, 64), 1), ((5, 33), 0), ((1031, 4), 0)]:
        yield Case(f"shape {shape}, dim {dim}", (samples.random(*shape), dim))
    for label, x in samples.layouts(3, 4, 96):
        yield Case(label, (x, -1))
    for label, x, dim in [
        ("one long row", spiked(samples, 300_001), 0),
        ("long rows", spiked(samples, 20_001, 3).T.contiguous(), 1),
        ("long columns", spiked(samples, 20_001, 4), 0),
    ]:
        yield Case(label, (x, dim), exact=True)
    if samples.dtype.is_floating_point:
        x = samples.random(3, 1031)
        x[0, 500], x[1, 77], x[2, 64], x[2, 900] = torch.nan, torch.inf, -torch.inf, torch.inf
        yield Case("NaN and infinity", (x, 1))


CUMSUM: Operator = declare(
    Operator(
        "cumsum",
        "(Tensor x, int dim) -> Tensor",
        _infer,
        dtypes=REALS,
        reference=torch.cumsum,
        terms=_terms,
        gradient=Gradient(
            lambda b: [b.run(CUMSUM_GRAD, *b.grads, *b.attributes)], terms=_gradient_terms
        ),
        in_place=True,
        autocast="float32",
        flops_per_element=1,
        cases=_cases,
        workloads=(
            Workload("cuda", (2**27,), torch.float32, one_tensor(-1)),
            Workload("cuda", (4096, 32768), torch.float32, one_tensor(-1), "last dim"),
            Workload("cpu", (2**21,), torch.float32, one_tensor(-1)),
        ),
        peers={"flag_gems": lambda gems, x, dim: gems.cumsum(x, dim)},
        batching=Batching(dims=("dim",), least_rank=1),
        autocast_as="cumsum",
    ),
    __name__,
)
CUMSUM_GRAD: Operator = declare(
    Operator(
        "cumsum_grad",
        "(Tensor grad, int dim) -> Tensor",
        _infer,
        gradient=Gradient(lambda b: [b.run(CUMSUM, *b.grads, *b.attributes)]),
        batching=Batching(dims=("dim",), least_rank=1),
    ),
    __name__,
)
