"""interleave."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator
from opkiln.core.dtypes import EVERY_DTYPE
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike
from opkiln.ops.common.pointwise import SHAPES, on_both, two_tensors


def interleave(
    a: Tensor,
    b: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Two tensors of one shape and dtype, with the last dimension `a0 b0 a1 b1 ...`."""
    return call(INTERLEAVE, (a, b), (), (), backend, variant, out)


def _infer(a: TensorInfo, b: TensorInfo) -> TensorInfo:
    check_alike(a, b)
    if a.rank == 0:
        raise OpkilnError("the tensors need at least one dimension, got shape ()")
    return dense((*a.shape[:-1], 2 * a.shape[-1]), a.dtype)


def _cases(samples: Samples) -> Iterator[Case]:
    for shape in filter(None, SHAPES):
        yield Case(f"shape {shape}", two_tensors(samples, shape))
    for label, a in samples.layouts(5, 6, 40):
        yield Case(label, (a, samples.random(5, 6, 40)))


INTERLEAVE = declare(
    Operator(
        "interleave",
        "(Tensor a, Tensor b) -> Tensor",
        _infer,
        dtypes=EVERY_DTYPE,
        reference=lambda a, b: torch.stack([a, b], -1).flatten(-2),
        gradient=Gradient(lambda b: [b.grads[0][..., 0::2], b.grads[0][..., 1::2]]),
        cases=_cases,
        workloads=on_both(two_tensors, (2**26,)),
        batching=Batching(),
    ),
    __name__,
)
