"""The BANG C variant of matmul and linear."""

from pathlib import Path

from opkiln.backends.bang.pointwise import elementwise
from opkiln.backends.bang.steps import SPACE, Steps, Tiles, variant
from opkiln.backends.indexing import Axis
from opkiln.core.plan import Source, constant, struct
from opkiln.core.registry import register_named
from opkiln.core.tensors import broadcast_strides
from opkiln.ops.matmul.product import Product

_FILE = Path(__file__).with_name("matmul.mlu")
_ROWS, _COLUMNS = 128, 64
_ACTIVATIONS = (None, "relu", "silu", "gelu")


def _plan(steps: Steps) -> None:
    p = Product.of(steps.call)
    m, n, k = p.sizes
    down, across = zip(p.c.steps, p.a.steps, p.b.steps, strict=True)
    bias_step = broadcast_strides(p.bias, (n,))[0] if p.bias else 0
    batch = (Axis(size, (*strides, 0)) for size, strides in p.batch.axes)
    axes = (Axis(n, (*across, bias_step)), Axis(m, (*down, 0)), *batch)
    views = [steps.view(slot) for slot in (p.c.slot, 0, 1, 2 if p.bias else 0)]
    tiles = Tiles.of(axes, views, _COLUMNS, _ROWS)
    options = constant("i", p.bias is not None, _ACTIVATIONS.index(p.activation))
    argument = struct(tiles.encoded, constant("q", k), options)
    steps.launch(Source((_FILE,), "matmul"), argument, tiles.count)


_TILED = variant("tiled", _plan, space={name: SPACE[name] for name in ("tasks", "union")})

register_named("matmul", bang=[_TILED])
register_named("linear", bang=[_TILED])
register_named("linear_grad", bang=[elementwise(_FILE, "GeluGrad")])
