"""The BANG C variant of correlate and of its two gradients."""

from opkiln.backends.bang.pointwise import share_of
from opkiln.backends.bang.steps import BangSteps, Tiles, variant
from opkiln.backends.indexing import Axis
from opkiln.core.builder import sources_beside
from opkiln.core.plan import constant, struct
from opkiln.dispatch import register
from opkiln.ops.correlate import CORRELATE, KERNEL_GRAD, SIGNAL_GRAD
from opkiln.ops.correlate.correlation import Correlation


def _plan(steps: BangSteps) -> None:
    for_kernel = steps.call.op is KERNEL_GRAD
    c, tile = Correlation.of(steps.call), steps.tile(6)
    y, x, h = map(steps.view, c.slots)
    axes = (Axis(c.outputs, c.steps), Axis(1, (0, 0, 0)), *c.batch.axes)
    columns = share_of(steps, c.outputs * c.rows, tile)
    tiles = Tiles.of(axes, (y, x, h._replace(start=c.first_tap)), columns, 1)
    summed, jobs = (c.rows, tiles.across) if for_kernel else (1, tiles.count)
    sizes = constant("q", c.samples, c.taps, c.padding, summed, jobs)
    source = sources_beside(__file__)("correlate.mlu", "correlate", tile)
    steps.launch(source, struct(tiles.encoded, sizes), jobs)


register(CORRELATE, SIGNAL_GRAD, KERNEL_GRAD, bang=[variant("tiled", _plan)])
