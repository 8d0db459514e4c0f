"""The CPU variants of max_pool2d and its gradient, best first."""

import math
from collections.abc import Callable

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Argument, Launch, Work, constant
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.max_pool2d import FORWARD, GRAD
from opkiln.ops.max_pool2d.window import Pool, Window

_source = sources_beside(__file__)
_MOST_UNROLLED = 225  # cells of a window
_MOST_BUFFERED = 2**15  # elements of the rows under a run of windows, which go on the stack
_RUN = 128  # windows
_QUICKLY_GATHERED, _MOST_GATHERED = 9, 25  # windows over one cell
_BAND = 2**15  # elements


def _work(
    pool: Pool, file: str, kernel: str, parameters: tuple[object, ...], *extra: Argument
) -> Work:
    kind, argument = pool.encode(INDEX64, fixed=file != "naive" and _is_small(pool.window))
    source = _source(f"{file}.cpp", kernel, *parameters, kind)
    return Work((Launch(source, (argument, *extra)),))


def _naive(call: Call) -> Work:
    pool = Pool.of(call)
    count, order = INDEX64(call.outputs[0].numel), constant("i", pool.channels_are_fastest)
    return _work(pool, "naive", "pool_naive", (pool.backward,), count, order)


def _forward(call: Call) -> Work:
    pool = Pool.of(call)
    if _goes_across_channels(pool):
        return _work(pool, "simd", "pool_pixels", ())
    if _is_small(pool.window):
        return _work(pool, "simd", "pool_rows", (_RUN,))
    return _work(pool, "wide", "pool_wide", ())


def _backward(call: Call) -> Work:
    pool = Pool.of(call)
    overlap = math.prod(map(ceil_div, pool.window.size, pool.window.stride))
    side_by_side = _goes_across_channels(pool) and pool.tensors[2].strides[1] == 1
    if side_by_side and overlap > _QUICKLY_GATHERED and pool.cells.dtype.itemsize >= 4:
        return _work(pool, "gradient", "pool_grad_channels", ())
    if side_by_side and overlap <= _MOST_GATHERED:
        return _work(pool, "gradient", "pool_grad_pixels", ())
    return _work(pool, "gradient", "pool_grad_rows", (_BAND,))


def _is_small(window: Window) -> bool:
    """Tell whether a window gets kernels of its own, with its loops unrolled."""
    height, width = window.size
    line = _RUN * window.stride[1] + width * window.dilation[1]
    is_near = max(window.stride[0], window.dilation[0]) <= _MOST_BUFFERED  # keeps products in int
    return height * width <= _MOST_UNROLLED and height * line <= _MOST_BUFFERED and is_near


def _goes_across_channels(pool: Pool) -> bool:
    return pool.cells.strides[1] == 1 and pool.cells.shape[1] >= 8


def _fits(call: Call) -> str | None:
    pool = Pool.of(call)
    return f"rows of at most {_BAND}" if pool.backward and pool.cells.shape[3] > _BAND else None


def _ladder(simd: Callable[[Call], Work]) -> list[Variant]:
    layouts = ("contiguous", "channels_last", "strided")
    entries = [Variant("simd", simd, needs=_fits, layout=layout) for layout in layouts]
    return [*entries, Variant("naive", _naive)]


register(*FORWARD, cpu=_ladder(_forward))
register(GRAD, cpu=_ladder(_backward))
