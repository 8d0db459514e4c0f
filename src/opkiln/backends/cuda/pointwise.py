"""Launch a pointwise loop on CUDA: choose how wide each operand's accesses can be."""

from pathlib import Path

from opkiln.backends.indexing import Axis, Index, Space, ceil_div, common_power_of_two
from opkiln.backends.pointwise import Loop, Operand
from opkiln.core.plan import Launch, Source, constant, instance
from opkiln.core.tensors import ALIGNMENT

_INCLUDE = Path(__file__).with_name("include")
THREADS = 128
SPACE = {"threads": (64, 128, 256, 512, 1024), "vectors_each": (1, 2, 4)}


def naive(loop: Loop) -> Launch:
    space = loop.space
    space_type, space_argument = space.encode(_index(loop))
    kinds, operands = loop.encode_operands(space)
    entry = instance("pointwise_naive", loop.functor, space_type, *kinds)
    return Launch(
        Source((_INCLUDE / "pointwise_naive.cuh", loop.file), entry),
        (loop.members, space_argument, *operands),
        grid=(ceil_div(space.count, THREADS), 1, 1),
        block=(THREADS, 1, 1),
    )


def vectorized(loop: Loop, threads: int = THREADS, vectors_each: int = 1) -> Launch:
    space = loop.space
    sizes = [operand.channels * operand.info.dtype.itemsize for operand in loop.operands]
    widest = ALIGNMENT // max(common_power_of_two(ALIGNMENT, size) for size in sizes)
    width = widest
    while True:
        accesses = [_access(each, space, t, width) for t, each in enumerate(loop.operands)]
        whole_rows = len(space.axes) == 1 or space.inner.size % width == 0
        if width == 1 or (whole_rows and "Scattered" not in accesses):
            break
        width //= 2
    repeat = min(vectors_each * widest // width, 8)

    tail = space.inner.size % width
    inner = Axis(space.inner.size // width, tuple(width * s for s in space.inner.strides))
    vectors = Space((inner, *space.axes[1:]))
    space_type, space_argument = vectors.encode(_index(loop))
    kinds, operands = loop.encode_operands(space, accesses)
    entry = instance(
        "pointwise_vectorized", threads, width, repeat, loop.functor, space_type, *kinds
    )
    return Launch(
        Source((_INCLUDE / "pointwise_vectorized.cuh", loop.file), entry),
        (loop.members, space_argument, constant("i", tail), *operands),
        grid=(max(1, ceil_div(vectors.count, threads * repeat)), 1, 1),
        block=(threads, 1, 1),
    )


def _index(loop: Loop) -> Index:
    return Index.covering(operand.info for operand in loop.operands)


def _access(operand: Operand, space: Space, position: int, width: int) -> str:
    """Say how `width` neighbours can move as a vector, or "Scattered" if they cannot."""
    step, channels = space.inner.strides[position], operand.channels
    row_strides = [axis.strides[position] for axis in space.axes[1:]]
    if channels > 1 and operand.channel_stride != 1:
        return "Scattered"
    if width == 1:
        access, first, count = "Forward", operand.start, channels
        row_strides.append(step)
    elif step == channels:
        access, first, count = "Forward", operand.start, channels * width
    elif step == -1 and channels == 1:
        access, first, count = "Backward", operand.start - (width - 1), width
    elif step == 0:
        access, first, count = "Repeated", operand.start, channels
    else:
        return "Scattered"
    size = operand.info.dtype.itemsize
    needed = common_power_of_two(ALIGNMENT, count * size)
    offsets = [operand.info.misalignment + first * size, *(size * s for s in row_strides)]
    return access if common_power_of_two(needed, *offsets) == needed else "Scattered"
