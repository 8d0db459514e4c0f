"""The BANG C variant of correlate and of its two gradients."""

from functools import partial
from pathlib import Path

from opkiln.backends.bang.pointwise import share_of
from opkiln.backends.bang.steps import Steps, Tiles, variant
from opkiln.backends.indexing import Axis
from opkiln.core.plan import Source, constant, instance, struct
from opkiln.core.registry import register_named
from opkiln.ops.correlate.correlation import Correlation


def _plan(steps: Steps, full: bool = False, for_kernel: bool = False) -> None:
    c, tile = Correlation.of(steps.call, full, for_kernel), steps.tile(6)
    y, x, h = map(steps.view, c.slots)
    axes = (Axis(c.outputs, c.steps), Axis(1, (0, 0, 0)), *c.batch.axes)
    columns = share_of(steps, c.outputs * c.rows, tile)
    tiles = Tiles.of(axes, (y, x, h._replace(start=c.first_tap)), columns, 1)
    summed, jobs = (c.rows, tiles.across) if for_kernel else (1, tiles.count)
    sizes = constant("q", c.samples, c.taps, c.padding, summed, jobs)
    source = Source((Path(__file__).with_name("correlate.mlu"),), instance("correlate", tile))
    steps.launch(source, struct(tiles.encoded, sizes), jobs)


register_named("correlate", bang=[variant("tiled", _plan)])
register_named("correlate_grad.signal", bang=[variant("tiled", partial(_plan, full=True))])
register_named("correlate_grad.kernel", bang=[variant("tiled", partial(_plan, for_kernel=True))])
