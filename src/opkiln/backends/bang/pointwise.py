"""Launch the pipelined loop of pipeline.h."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from opkiln.backends.bang.steps import INCLUDE, BangSteps, Tiles, View, variant
from opkiln.backends.indexing import Axis, Space, ceil_div
from opkiln.backends.pointwise import Loop, Operand, moving, operands
from opkiln.core.call import Call
from opkiln.core.plan import Scalar, Source, Struct, instance, struct
from opkiln.core.registry import Variant
from opkiln.core.tensors import dense

_PIPELINE = INCLUDE / "pipeline.h"
_SMALLEST_TILE = 2048  # elements; below it a copy's latency outweighs one more task
_ROWS_FOR_BROADCAST = 32  # of a tile, over which one read of a broadcast row is shared


def tile_for(steps: BangSteps, num_tensors: int) -> int:
    return steps.tile(3 * num_tensors + 3)


def share_of(steps: BangSteps, elements: int, capacity: int) -> int:
    """Size a tile so that every core gets several to pipeline, unless they would be too small."""
    return min(capacity, max(_SMALLEST_TILE, ceil_div(elements, 4 * steps.cores)))


def launch_tiles(
    steps: BangSteps, file: Path, functor: str, members: Struct, tiles: Tiles, outputs: int = 1
) -> None:
    count = len(tiles.views)
    kernel = instance("pipelined", tile_for(steps, count), outputs, count, functor)
    steps.launch(Source((_PIPELINE, file), kernel), struct(tiles.encoded, members), tiles.count)


def launch(steps: BangSteps, loop: Loop, bits: bool = False) -> None:
    """`loop.file` is a .mlu file. With `bits`, elements are moved rather than computed on."""
    packed = [_with_adjacent_channels(steps, loop, each) for each in loop.operands]
    for own, copy in zip(loop.operands, packed, strict=True):
        if copy is not own and not own.is_output:
            _copy_channels(steps, loop, copy, own)
    views = [View(o.slot, o.info.dtype, o.start, o.channels, bits) for o in packed]
    space = Space.of(loop.shape, *(each.strides for each in packed))
    capacity = tile_for(steps, len(views)) // max(view.floats for view in views)
    if space.count:
        tiles = _cut(space, views, share_of(steps, space.count, capacity))
        outputs = sum(each.is_output for each in packed)
        launch_tiles(steps, loop.file, loop.functor, loop.members, tiles, outputs)
    for own, copy in zip(loop.operands, packed, strict=True):
        if copy is not own and own.is_output:
            _copy_channels(steps, loop, own, copy)


def copy(steps: BangSteps, loop: Loop) -> None:
    """Launch a loop that `moving` made."""
    launch(steps, replace(loop, file=_PIPELINE), bits=True)


def _cut(space: Space, views: Sequence[View], elements: int) -> Tiles:
    """A tile runs across the output, and down whichever axis saves the most traffic."""
    across, *others = space.axes
    others = others or [Axis(1, (0,) * len(views))]

    def is_transposed(axis: Axis) -> bool:
        return any(0 < abs(a) < abs(b) for a, b in zip(axis.strides, across.strides, strict=True))

    def is_broadcast(axis: Axis) -> bool:
        return any(b and not a for a, b in zip(axis.strides, across.strides, strict=True))

    by_closeness = sorted(others, key=lambda axis: min(abs(s) or math.inf for s in axis.strides))
    if down := next(filter(is_transposed, by_closeness), None):
        rows = math.isqrt(elements)
    elif down := next(filter(is_broadcast, others), None):
        rows = _ROWS_FOR_BROADCAST
    else:
        down, rows = others[0], 1
    others.remove(down)
    columns = min(across.size, elements // min(rows, down.size))
    return Tiles.of((across, down, *others), views, columns, elements // columns)


def _with_adjacent_channels(steps: BangSteps, loop: Loop, operand: Operand) -> Operand:
    """Return the operand, or scratch to stand in for it if its channels lie apart."""
    if operand.channels == 1 or operand.channel_stride == 1:
        return operand
    info = dense((*loop.shape, operand.channels), operand.info.dtype)
    slot = steps.scratch(info.numel, info.dtype).slot
    return replace(
        operand, slot=slot, info=info, strides=info.strides[:-1], start=0, channel_stride=1
    )


def _copy_channels(steps: BangSteps, loop: Loop, to: Operand, source: Operand) -> None:
    views = (
        replace(o, strides=(*o.strides, o.channel_stride), channels=1, is_output=o is to)
        for o in (to, source)
    )
    copy(steps, moving((*loop.shape, to.channels), *views))


def over(describe: Callable[[Call], Loop], file: Path | None = None, bits: bool = False) -> Variant:
    """Make a variant for the C++ backends' loop, with the functor of the same name in `file`."""

    def plan(steps: BangSteps) -> None:
        loop = describe(steps.call)
        functor = loop.functor.partition("<")[0]
        launch(steps, replace(loop, file=file or _PIPELINE, functor=functor), bits)

    return variant("pipelined", plan, dtypes=None) if bits else variant("pipelined", plan)


def elementwise(file: Path, functor: str) -> Variant:
    """Make a variant for `functor` over broadcast tensors. Its members are the call's scalars."""

    def describe(call: Call) -> Loop:
        members = struct(*(Scalar(index, "f") for index in range(len(call.scalars))))
        shape = call.outputs[0].shape
        return Loop(file, functor, shape, operands(call, shape), members)

    return over(describe, file)
