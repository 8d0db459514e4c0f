"""The BANG C variant of matmul and linear."""

from opkiln.backends.bang.steps import SPACE, BangSteps, Tiles, variant
from opkiln.backends.indexing import Axis
from opkiln.core.builder import sources_beside
from opkiln.core.plan import constant, struct
from opkiln.dispatch import register
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.product import Product

_ROWS, _COLUMNS = 128, 64
_ACTIVATIONS = (None, "relu", "silu", "gelu")


def _plan(steps: BangSteps) -> None:
    p = Product.of(steps.call)
    m, n, k = p.sizes
    down, across = zip(p.c.steps, p.a.steps, p.b.steps, strict=True)
    bias_step = p.bias.step if p.bias else 0
    batch = (Axis(size, (*strides, 0)) for size, strides in p.batch.axes)
    axes = (Axis(n, (*across, bias_step)), Axis(m, (*down, 0)), *batch)
    views = [steps.view(slot) for slot in (p.c.slot, p.a.slot, p.b.slot, (p.bias or p.a).slot)]
    tiles = Tiles.of(axes, views, _COLUMNS, _ROWS)
    options = constant("i", p.bias is not None, _ACTIVATIONS.index(p.activation))
    argument = struct(tiles.encoded, constant("q", k), options)
    steps.launch(sources_beside(__file__)("matmul.mlu", "matmul"), argument, tiles.count)


_TILED = variant("tiled", _plan, space={name: SPACE[name] for name in ("tasks", "union")})

register(MATMUL, LINEAR, bang=[_TILED])
