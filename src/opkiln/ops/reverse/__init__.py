"""reverse: a copy from a view with a negative stride, or in place a swap of the two halves."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator
from opkiln.core.dtypes import EVERY_DTYPE
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import checked_dim
from opkiln.ops.common.pointwise import like_input, on_both, one_tensor, unary_cases


def reverse(
    x: Tensor,
    /,
    dim: int = -1,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x` with one dimension back to front, as `torch.flip`. `out=x` reverses in place."""
    return call(REVERSE, (x,), (), (dim,), backend, variant, out)


def _infer(x: TensorInfo, dim: int) -> TensorInfo:
    checked_dim(dim, x)
    return like_input(x)


def _cases(samples: Samples) -> Iterator[Case]:
    yield from unary_cases(samples, -1)
    for dim in (0, 1):
        yield Case(f"dim {dim}", (samples.random(7, 6, 32), dim))


REVERSE: Operator = declare(
    Operator(
        "reverse",
        "(Tensor x, int dim) -> Tensor",
        _infer,
        dtypes=EVERY_DTYPE,
        reference=lambda x, dim: torch.flip(x, (dim,)),
        gradient=Gradient(lambda b: [b.run(REVERSE, *b.grads, *b.attributes)]),
        in_place=True,
        cases=_cases,
        workloads=on_both(one_tensor(-1), (2**27,)),
        peers={"flag_gems": lambda gems, x, dim: gems.flip(x, (dim,))},
        batching=Batching(dims=("dim",), least_rank=1),
    ),
    __name__,
)
