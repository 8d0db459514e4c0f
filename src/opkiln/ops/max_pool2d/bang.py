"""The BANG C variants of max_pool2d and its gradient, best first. This builds pool.mlu's struct."""

from typing import NamedTuple

import torch

from opkiln.backends.bang.steps import SPACE, BangSteps, View, variant
from opkiln.backends.indexing import ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import constant, struct
from opkiln.dispatch import register
from opkiln.ops.max_pool2d import FORWARD, GRAD
from opkiln.ops.max_pool2d.window import Pool

_REREAD = 40  # a section has so many times the rows that it shares with the next
_RUN = 16
_MOST_TAPS = 65535


class _Slide(NamedTuple):
    size: int
    stride: int
    padding: int
    dilation: int
    cells: int
    pooled: int

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def reach(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + max(self.extent, self.stride)

    def fitting(self, cells: int) -> int:
        return (cells - self.reach(1)) // self.stride + 1


def _slides(pool: Pool) -> tuple[_Slide, ...]:
    return tuple(map(_Slide, *pool.window[:4], pool.cells.shape[2:], pool.pooled.shape[2:]))


def _tile(steps: BangSteps, pool: Pool) -> int:
    return steps.tile(5 if pool.backward else 4)


def _launch(steps: BangSteps, pool: Pool, name: str, jobs: int, *cut: int) -> None:
    images = [
        struct(
            pointer,
            constant("q", *(stride * info.dtype.itemsize for stride in info.strides)),
            View(0, info.dtype, channels=int(at < 2 or pool.winners is not None)).element,
        )
        for at, (pointer, info) in enumerate(zip(pool.pointers, pool.tensors, strict=True))
    ]
    down, across = _slides(pool)
    count, channels = pool.cells.shape[:2]
    argument = struct(*images, constant("q", count), constant("i", channels, *down, *across, *cut))
    kernel = f"pool_{name}_grad" if pool.backward else f"pool_{name}"
    source = sources_beside(__file__)(f"{name}.mlu", kernel, _tile(steps, pool))
    steps.launch(source, argument, jobs)


def _room(steps: BangSteps, pool: Pool) -> int:
    """Return how many cells fit a tile. With a stride of 1, each has an index of two floats."""
    wide = pool.winners is not None and pool.winners.dtype == torch.int64
    return _tile(steps, pool) // (1 + (wide and pool.window.stride == (1, 1)))


def _lack(call: Call, whole_plane: bool = False) -> str | None:
    pool = Pool.of(call)
    down, across = _slides(pool)
    if down.size * across.size > _MOST_TAPS or down.extent * across.cells >= 2**24:
        return f"a window of at most {_MOST_TAPS} cells, whose rows hold under 2^24 of the plane's"
    if any(max(info.strides[1:]) * info.dtype.itemsize >= 2**31 for info in pool.tensors):
        return "images of under 2 GiB"
    if whole_plane:
        rows, columns = (max(s.reach(s.pooled), s.cells) for s in (down, across))
    else:
        rows, columns = down.reach(1), across.reach(1 + (across.extent - 1) // across.stride)
    room = _room(BangSteps(call), pool)
    what = "a padded plane" if whole_plane else "a window and its neighbours"
    return None if rows * columns <= room else f"{what} of at most {room} cells"


def _simple(steps: BangSteps) -> None:
    pool = Pool.of(steps.call)
    _launch(steps, pool, "simple", pool.cells.shape[0] * pool.cells.shape[1], 1, 1, 1, 1)


def _tiled(steps: BangSteps) -> None:
    pool = Pool.of(steps.call)
    down, across = _slides(pool)
    room, (images, channels) = _room(steps, pool), pool.cells.shape[:2]
    # Backward, windows go on past the last output until their corners have covered every cell.
    rows, columns = (
        ceil_div(s.cells + s.padding, s.stride) if pool.backward else s.pooled
        for s in (down, across)
    )
    before = (across.extent - 1) // across.stride if pool.backward else 0
    span = min(columns, across.fitting(room // down.reach(1)) - before)
    span = ceil_div(columns, ceil_div(columns, span))
    width = across.reach(min(span + before, columns))
    # Planes are shared out over the cores, but channels that lie side by side go in whole runs.
    wanted = max(ceil_div(images * channels, steps.cores), _RUN if pool.channels_are_fastest else 0)
    planes = min(steps.call.tuned.get("planes", wanted), channels, room // (width * down.reach(1)))
    planes = ceil_div(channels, ceil_div(channels, planes))
    band = min(rows, down.fitting(room // (width * planes)))
    jobs = images * ceil_div(channels, planes) * ceil_div(columns, span)
    shared = down.extent - (1 if pool.backward else down.stride)
    shortest = max(1, _REREAD * shared // down.stride)
    section = ceil_div(rows, max(1, min(rows // shortest, ceil_div(steps.cores, jobs))))
    _launch(steps, pool, "tiled", jobs * ceil_div(rows, section), planes, band, span, section)


_WINNERS = (torch.uint8, torch.int64)
_SPACE = {**SPACE, "planes": (1, 4, 16, 64)}
_VARIANTS = [
    variant("channels_last", _tiled, _lack, layout="channels_last", space=_SPACE, also=_WINNERS),
    variant("tiled", _tiled, _lack, space=_SPACE, also=_WINNERS),
    variant("simple", _simple, lambda call: _lack(call, whole_plane=True), also=_WINNERS),
]
register(*FORWARD, GRAD, bang=_VARIANTS)
