"""What pointwise contracts share: their output, their cases and their workloads."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from opkiln.core.contract import Case, Workload
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense_like

# Sizes below, at and around a vector, a warp and a block, with more than one block among them.
SHAPES: tuple[Shape, ...] = ((), (0,), (3, 0, 5), (1,), (7,), (4096,), (9, 1031))


def like_input(x: TensorInfo, *_: Any) -> TensorInfo:
    return dense_like(x.shape, x.dtype, x)


def unary_cases(samples: Samples, *attributes: Any) -> Iterator[Case]:
    for shape in SHAPES:
        yield Case(f"shape {shape}", (samples.random(*shape, scale=3.0), *attributes))
    for label, x in samples.layouts(5, 6, 40):
        yield Case(label, (x, *attributes))


def one_tensor(*attributes: Any) -> Callable[[Samples, Shape], tuple[Any, ...]]:
    """Make a workload's arguments: a random tensor of its shape, then `attributes`."""
    return lambda samples, shape: (samples.random(*shape), *attributes)


def two_tensors(samples: Samples, shape: Shape) -> tuple[Any, ...]:
    return samples.random(*shape), samples.random(*shape)


def on_both(
    arguments: Callable[[Samples, Shape], tuple[Any, ...]],
    cuda_shape: Shape,
    cuda_dtype: torch.dtype = torch.float32,
    cpu_shape: Shape = (2**18,),
    cpu_dtype: torch.dtype = torch.float32,
) -> tuple[Workload, ...]:
    return (
        Workload("cuda", cuda_shape, cuda_dtype, arguments),
        Workload("cpu", cpu_shape, cpu_dtype, arguments),
    )
