"""What pointwise contracts share: their variants on every backend, their cases and workloads."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from opkiln.backends.cpu import pointwise as cpu
from opkiln.backends.cuda import pointwise as cuda
from opkiln.backends.pointwise import Loop, operands
from opkiln.core.contract import Case, Workload
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Launch, Scalar, Work, instance, struct
from opkiln.core.registry import Call, Variant
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense_like

# Sizes below, at and around a vector, a warp and a block, with more than one block among them.
SHAPES: tuple[Shape, ...] = ((), (0,), (3, 0, 5), (1,), (7,), (4096,), (9, 1031))


def variant(
    name: str, launch: Callable[..., Launch], describe: Callable[[Call], Loop], **rest: Any
) -> Variant:
    """The names in a `space` are keywords of `launch`."""

    def plan(call: Call) -> Work:
        tuned = {name: call.tuned[name] for name in rest.get("space", ()) if name in call.tuned}
        return Work((launch(describe(call), **tuned),))

    return Variant(name, plan, **rest)


def variants(describe: Callable[[Call], Loop]) -> dict[str, list[Variant]]:
    """Every backend's ladder for the loop that `describe` makes of a call."""
    return {
        "cuda": [
            variant("vectorized", cuda.vectorized, describe, space=cuda.SPACE),
            variant("naive", cuda.naive, describe),
        ],
        "cpu": [variant("simd", cpu.simd, describe), variant("naive", cpu.naive, describe)],
    }


def elementwise(file: Path, functor: str) -> dict[str, list[Variant]]:
    """The variants for `functor<T>` over broadcast tensors; its members are the call's scalars."""

    def describe(call: Call) -> Loop:
        result = call.outputs[0]
        code = "f" if widened(result.dtype) == torch.float32 else "d"
        members = struct(*(Scalar(index, code) for index in range(len(call.scalars))))
        name = instance(functor, cpp_type(result.dtype))
        return Loop(file, name, result.shape, operands(call, result.shape), members)

    return variants(describe)


def like_input(x: TensorInfo, *_: Any) -> TensorInfo:
    return dense_like(x.shape, x.dtype, x)


def unary_cases(samples: Samples, *attributes: Any) -> Iterator[Case]:
    for shape in SHAPES:
        yield Case(f"shape {shape}", (samples.random(*shape, scale=3.0), *attributes))
    for label, x in samples.layouts(5, 6, 40):
        yield Case(label, (x, *attributes))


def one_tensor(*attributes: Any) -> Callable[[Samples, Shape], tuple[Any, ...]]:
    """The arguments of a workload: a random tensor of its shape, then `attributes`."""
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
