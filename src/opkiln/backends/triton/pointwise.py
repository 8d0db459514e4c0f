"""Launch a pointwise loop in Triton."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opkiln.backends.indexing import Axis, Space, ceil_div
from opkiln.backends.pointwise import Loop, Operand, operands
from opkiln.backends.triton.steps import (
    Fixed,
    Function,
    Pointer,
    TritonSteps,
    bits_of,
    variant,
    walk,
)
from opkiln.core.call import Call
from opkiln.core.dtypes import widened
from opkiln.core.plan import Scalar
from opkiln.core.registry import Variant
from opkiln.core.tensors import ALIGNMENT, Shape

_FILE = Path(__file__).with_name("pointwise_kernel.py")
IDENTITY = Function(_FILE, "identity")
SPACE = {"block": (512, 1024, 2048, 4096, 8192), "warps": (2, 4, 8)}


def launch(
    steps: TritonSteps,
    formula: Function,
    shape: Shape,
    views: Sequence[Operand],
    scalars: tuple[Any, ...] = (),
    bits: bool = False,
) -> None:
    """`formula` takes a value of each input and then `scalars`, and returns one for each output.

    If the output has channels they become the fastest dimension, and the formula is first told
    each element's channel. With `bits`, elements are moved rather than computed on.
    """
    space = Space.of(shape, *(view.strides for view in views))
    channels = views[0].channels
    steps_of_channels = tuple(view.channel_stride * (view.channels > 1) for view in views)
    axes = (Axis(channels, steps_of_channels), *space.axes)
    parts = 2 if bits and views[0].info.dtype == torch.complex128 else 1
    if parts == 2:  # no integer is that wide, so a second program moves the second halves
        doubled = (Axis(size, tuple(2 * stride for stride in strides)) for size, strides in axes)
        axes = (*doubled, Axis(2, (1,) * len(views)))
    space = Space(axes)

    def encode(position: int) -> dict[str, Any]:
        view = views[position]
        data = Pointer(view.slot, bits_of(view.info.dtype)) if bits else steps.pointer(view.slot)
        path = walk(space, position)
        # To divide by a few channels costs nothing if the compiler knows the number.
        sizes = tuple(Fixed(size) if size == channels else size for size in path["sizes"])
        return {"data": data, "start": parts * view.start, **path, "sizes": sizes}

    narrowest = min(view.info.dtype.itemsize for view in views)
    block = steps.choice("block", max(1024, 128 * ALIGNMENT // narrowest))
    steps.launch(
        Function(_FILE, "pointwise"),
        max(1, ceil_div(space.count, block)),
        steps.choice("warps", 4),
        loop={
            "outputs": tuple(encode(i) for i, view in enumerate(views) if view.is_output),
            "inputs": tuple(encode(i) for i, view in enumerate(views) if not view.is_output),
            "scalars": scalars,
            "FORMULA": formula,
            "CHANNELS": channels,
        },
        count=space.count,
        BLOCK=block,
    )


def in_parts(view: Operand) -> Operand:
    """View complex numbers as two channels of real ones. A real view is left as it is."""
    if not view.info.dtype.is_complex:
        return view
    strides = tuple(2 * stride for stride in view.strides)
    return replace(view, strides=strides, start=2 * view.start, channels=2, channel_stride=1)


def variants(plan: Callable[[TritonSteps], None]) -> list[Variant]:
    return [variant("pointwise", plan, space=SPACE)]


def copy(steps: TritonSteps, loop: Loop) -> None:
    """Launch a loop that `moving` made."""
    launch(steps, IDENTITY, loop.shape, loop.operands, bits=True)


def over(describe: Callable[[Call], Loop], formula: Function, bits: bool = False) -> list[Variant]:
    """Make the variants for `formula` over the views that the C++ backends loop over."""

    def plan(steps: TritonSteps) -> None:
        loop = describe(steps.call)
        launch(steps, formula, loop.shape, loop.operands, bits=bits)

    return variants(plan)


def elementwise(formula: Function) -> list[Variant]:
    """Make the variants for `formula` over broadcast tensors, and then the call's scalars."""

    def plan(steps: TritonSteps) -> None:
        call = steps.call
        result = call.outputs[0]
        code = "f" if widened(result.dtype) == torch.float32 else "d"
        scalars = tuple(Scalar(index, code) for index in range(len(call.scalars)))
        launch(steps, formula, result.shape, operands(call, result.shape), scalars)

    return variants(plan)
