"""The CPU variants of max_pool2d and its gradient, best first."""

import math
from collections.abc import Callable
from pathlib import Path

from opkiln.backends.indexing import INDEX64
from opkiln.core.plan import Argument, Launch, Source, Work, constant, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.max_pool2d.window import Pool

_MOST_UNROLLED = 64  # cells of a window; also the largest stride and dilation
_BAND = 2**15  # elements


def _work(
    pool: Pool, file: str, kernel: str, parameters: tuple[object, ...], *extra: Argument
) -> Work:
    kind, argument = pool.encode(INDEX64, fixed=file != "naive")
    source = Source((Path(__file__).with_name(f"{file}.cpp"),), instance(kernel, *parameters, kind))
    return Work((Launch(source, (argument, *extra)),))


def _naive(call: Call) -> Work:
    pool = Pool.of(call)
    count, order = INDEX64(call.outputs[0].numel), constant("i", pool.channels_are_fastest)
    return _work(pool, "naive", "pool_naive", (pool.backward,), count, order)


def _forward(call: Call) -> Work:
    pool = Pool.of(call)
    return _work(pool, "simd", "pool_pixels" if _goes_across_channels(pool) else "pool_rows", ())


def _backward(call: Call) -> Work:
    pool = Pool.of(call)
    if _goes_across_channels(pool) and pool.tensors[2].strides[1] == 1:
        return _work(pool, "gradient", "pool_grad_pixels", ())
    return _work(pool, "gradient", "pool_grad_rows", (_BAND,))


def _goes_across_channels(pool: Pool) -> bool:
    return pool.channels_are_fastest and pool.cells.shape[1] >= 8


def _fits(call: Call) -> str | None:
    pool = Pool.of(call)
    window = pool.window
    if max(math.prod(window.size), *window.stride, *window.dilation) > _MOST_UNROLLED:
        return f"a window of at most {_MOST_UNROLLED} cells, and no larger stride or dilation"
    return f"rows of at most {_BAND}" if pool.backward and pool.cells.shape[3] > _BAND else None


def _ladder(simd: Callable[[Call], Work]) -> list[Variant]:
    layouts = ("contiguous", "channels_last", "strided")
    entries = [Variant("simd", simd, needs=_fits, layout=layout) for layout in layouts]
    return [*entries, Variant("naive", _naive)]


FORWARD, BACKWARD = _ladder(_forward), _ladder(_backward)
