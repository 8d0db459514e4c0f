"""The CUDA variants of max_pool2d and its gradient, best first."""

import math
from collections.abc import Callable

from opkiln.backends.indexing import INDEX64, Index, ceil_div, common_power_of_two
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Work, constant, struct
from opkiln.core.registry import Variant
from opkiln.core.tensors import ALIGNMENT
from opkiln.dispatch import register
from opkiln.ops.max_pool2d import FORWARD, GRAD
from opkiln.ops.max_pool2d.window import Pool

_source = sources_beside(__file__)
THREADS = 128
_LARGEST_UNROLLED = 7  # a window's side, and a stride


def _naive(call: Call) -> Work:
    pool = Pool.of(call)
    kind, argument = pool.encode(_index(pool), fixed=False)
    source = _source("naive.cu", "pool_naive", pool.backward, kind)
    count = call.outputs[0].numel
    arguments = (argument, INDEX64(count), constant("i", pool.channels_are_fastest))
    return Work((Launch(source, arguments, (ceil_div(count, 256), 1, 1), (256, 1, 1)),))


def _index(pool: Pool) -> Index:
    reach = max(
        size * step for size, step in zip(pool.window.size, pool.window.dilation, strict=True)
    )
    return Index.covering(pool.tensors) if reach < 2**20 else INDEX64


def _channel_width(pool: Pool) -> int:
    if not pool.channels_are_fastest or any(info.strides[1] != 1 for info in pool.tensors):
        return 1
    # int64 indices would be several vectors for each thread, and those do not coalesce.
    widest = ALIGNMENT // max(info.dtype.itemsize for info in pool.tensors)
    return common_power_of_two(
        widest,
        pool.cells.shape[1],
        *(info.misalignment // info.dtype.itemsize for info in pool.tensors),
        *(info.strides[dim] for info in pool.tensors for dim in (0, 2, 3)),
    )


def _tuned(pool: Pool, kernel: str, channels: int, plane: tuple[int, ...], *patch: int) -> Work:
    """Each thread takes `channels` channels of a patch of `plane`: its rows, and its columns."""
    index, (rows, columns) = _index(pool), (*patch, 1)[:2]
    counts = (
        pool.cells.shape[1] // channels,
        ceil_div(plane[1], columns),
        ceil_div(plane[0], rows),
    )
    kind, argument = pool.encode(index, fixed=True)
    launch = Launch(
        _source("tuned.cu", kernel, THREADS, pool.channels_are_fastest, channels, *patch, kind),
        (argument, struct(*map(index.divisor, counts))),
        grid=(ceil_div(pool.cells.shape[0] * math.prod(counts), THREADS), 1, 1),
        block=(THREADS, 1, 1),
    )
    return Work((launch,))


def _forward(call: Call) -> Work:
    pool = Pool.of(call)
    channels, plane = _channel_width(pool), pool.pooled.shape[2:]
    # The more that windows overlap, the more a tall patch saves.
    stride, overlap = pool.window.stride[0], pool.window.size[0] // pool.window.stride[0]
    most = (
        (4 if overlap > 1 else 1) if channels > 1 else max(1, (16 if overlap > 1 else 8) // stride)
    )
    rows = ceil_div(plane[0], ceil_div(plane[0], most))  # so that the last patch is nearly full
    return _tuned(pool, "pool_tuned", channels, plane, rows)


def _backward(call: Call) -> Work:
    pool = Pool.of(call)
    channels, cells, (down, across) = _channel_width(pool), pool.cells, pool.window.stride
    if pool.channels_are_fastest:
        rows, columns = (2 if stride <= 2 else 1 for stride in (down, across))
    else:  # the gradient is freshly allocated, so its rows are as aligned as their length
        columns = common_power_of_two(ALIGNMENT // cells.dtype.itemsize, cells.shape[3])
        rows = down * max(1, (4 if columns == 1 or pool.window.size[0] > 3 else 2) // down)
    return _tuned(pool, "pool_grad_tuned", channels, cells.shape[2:], rows, columns)


def _unrolls(call: Call) -> str | None:
    window = Pool.of(call).window
    if window.dilation == (1, 1) and max(*window.size, *window.stride) <= _LARGEST_UNROLLED:
        return None
    return f"no dilation, and a window and stride of at most {_LARGEST_UNROLLED}"


def _ladder(tuned: Callable[[Call], Work]) -> list[Variant]:
    layouts = ("contiguous", "channels_last", "strided")
    entries = [Variant("tuned", tuned, needs=_unrolls, layout=layout) for layout in layouts]
    return [*entries, Variant("naive", _naive)]


register(*FORWARD, cuda=_ladder(_forward))
register(GRAD, cuda=_ladder(_backward))
