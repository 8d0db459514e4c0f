"""The BANG C variants of matmul and linear, best first."""

from opkiln.backends.bang.steps import SPACE, BangSteps, Tiles, variant
from opkiln.backends.indexing import Axis, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.plan import constant, struct
from opkiln.dispatch import register
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.product import Product

_SIDE = 128  # the most rows and columns of a tile
_LANES = 64  # The matrix unit computes this many columns at once.
_FEWEST_ROWS = 32  # for which a core is worth its own copy of b
_ACTIVATIONS = (None, "relu", "silu", "gelu")


def _tiles(steps: BangSteps, columns: int, rows: int) -> Tiles:
    p = Product.of(steps.call)
    m, n, _ = p.sizes
    down, across = zip(p.c.steps, p.a.steps, p.b.steps, strict=True)
    bias_step = p.bias.step if p.bias else 0
    batch = (Axis(size, (*strides, 0)) for size, strides in p.batch.axes)
    axes = (Axis(n, (*across, bias_step)), Axis(m, (*down, 0)), *batch)
    views = [steps.view(slot) for slot in (p.c.slot, p.a.slot, p.b.slot, (p.bias or p.a).slot)]
    return Tiles.of(axes, views, columns, rows)


def _launch(steps: BangSteps, name: str, tiles: Tiles) -> None:
    p = Product.of(steps.call)
    options = constant("i", p.bias is not None, _ACTIVATIONS.index(p.activation))
    argument = struct(tiles.encoded, constant("q", p.sizes[2]), options)
    steps.launch(sources_beside(__file__)(f"{name}.mlu", f"matmul_{name}"), argument, tiles.count)


def _tiled(steps: BangSteps) -> None:
    _launch(steps, "tiled", _tiles(steps, _LANES, _SIDE))


def _pipelined(steps: BangSteps) -> None:
    """Take the largest tile, unless that leaves cores idle: then a narrower, and a shorter one."""
    fills_device = _tiles(steps, _SIDE, _SIDE).count >= steps.cores
    columns = steps.choice("columns", _SIDE if fills_device else _LANES)
    tall = _tiles(steps, columns, _SIDE)
    bands = max(1, steps.cores // (tall.across * tall.batches))
    rows = min(_SIDE, max(_FEWEST_ROWS, ceil_div(tall.axes[1].size, bands)))
    _launch(steps, "pipelined", _tiles(steps, columns, steps.choice("rows", rows)))


_LAUNCHES = {name: SPACE[name] for name in ("tasks", "union")}
_TILES = {"rows": (16, 32, 64, 96, _SIDE), "columns": (_LANES, _SIDE)}

register(
    MATMUL,
    LINEAR,
    bang=[
        variant("pipelined", _pipelined, space={**_TILES, **_LAUNCHES}),
        variant("tiled", _tiled, space=_LAUNCHES),
    ],
)
