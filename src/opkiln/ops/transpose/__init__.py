"""transpose. Its tiled kernels also serve any copy that changes the fastest dimension."""

from collections.abc import Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator, Workload
from opkiln.core.dtypes import EVERY_DTYPE
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense, last_two_swapped
from opkiln.dispatch import call, declare
from opkiln.ops.common import pointwise


def transpose(
    x: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x` with its last two dimensions swapped, as a new contiguous tensor."""
    return call(TRANSPOSE, (x,), (), (), backend, variant, out)


def _infer(x: TensorInfo) -> TensorInfo:
    if x.rank < 2:
        raise OpkilnError(f"x needs at least 2 dimensions, got shape {x.shape}")
    return dense(last_two_swapped(x.shape), x.dtype)


def _cases(samples: Samples) -> Iterator[Case]:
    shapes = [(0, 5), (2, 3, 0), (1, 1), (1, 70), (144, 272), (67, 131), (66, 70), (1500, 3)]
    for shape in [*shapes, (3, 1500), (50, 4, 4), (2, 3, 40, 24)]:
        yield Case(f"shape {shape}", (samples.random(*shape),))
    for label, x in samples.layouts(3, 72, 80):
        yield Case(label, (x,))


TRANSPOSE: Operator = declare(
    Operator(
        "transpose",
        "(Tensor x) -> Tensor",
        _infer,
        dtypes=EVERY_DTYPE,
        reference=lambda x: x.mT.clone(memory_format=torch.contiguous_format),
        gradient=Gradient(lambda b: [b.run(TRANSPOSE, *b.grads)]),
        cases=_cases,
        workloads=(
            *pointwise.on_both(pointwise.one_tensor(), (7000, 6000), cpu_shape=(4096, 4096)),
            Workload("cuda", (16384, 16384), torch.bfloat16, pointwise.one_tensor()),
        ),
        batching=Batching(),
    ),
    __name__,
)
