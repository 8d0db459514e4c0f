"""transpose. Its tiled kernels also serve any copy that changes the fastest dimension."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from opkiln.backends.pointwise import Loop, moving, operands
from opkiln.core.contract import Case, Gradient, Operator, Workload
from opkiln.core.dtypes import EVERY_DTYPE
from opkiln.core.errors import OpkilnError
from opkiln.core.registry import Call, Variant
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense, last_two_swapped
from opkiln.dispatch import call, declare
from opkiln.ops import pointwise
from opkiln.ops.transpose import cpu, cuda
from opkiln.ops.transpose.matrices import is_worth_tiling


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


def copy_variants(describe: Callable[[Call], Loop]) -> dict[str, list[Variant]]:
    """The pointwise ladder for a loop that only moves data, with the tiled kernels in front."""
    ladders = pointwise.variants(describe)
    for backend, name, launch in [
        ("cuda", "swizzled", cuda.swizzled),
        ("cpu", "blocked", cpu.blocked),
    ]:
        tiles = pointwise.variant(
            name, launch, describe, suits=lambda c: is_worth_tiling(describe(c))
        )
        ladders[backend].insert(0, tiles)
    return ladders


def _infer(x: TensorInfo) -> TensorInfo:
    if x.rank < 2:
        raise OpkilnError(f"x needs at least 2 dimensions, got shape {x.shape}")
    return dense(last_two_swapped(x.shape), x.dtype)


def loop_of(call: Call) -> Loop:
    y, x = operands(call, bits=True)
    return moving(y.info.shape, y, replace(x, strides=last_two_swapped(x.strides)))


def _variants() -> dict[str, list[Variant]]:
    """On CUDA the two lowest rungs are transposes of their own, to be read as a lesson."""
    ladders = copy_variants(loop_of)
    ladders["cuda"][-1:] = [
        pointwise.variant("tiled", cuda.tiled, loop_of),
        pointwise.variant("naive", cuda.naive, loop_of),
    ]
    return ladders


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
    ),
    **_variants(),
)
