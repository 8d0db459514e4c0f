"""The Triton variant of correlate and of its two gradients."""

from functools import partial

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.triton.steps import Steps, functions_beside, variant
from opkiln.core.registry import register_named
from opkiln.ops.correlate.correlation import Correlation


def _plan(steps: Steps, full: bool = False, for_kernel: bool = False) -> None:
    c, block = Correlation.of(steps.call, full, for_kernel), steps.choice("block", 8192)
    lengths = (c.outputs, c.samples, c.taps)
    y, x, h = (
        steps.tensor(c.slots[i], c.batch, i, step=c.steps[i], length=lengths[i]) for i in range(3)
    )
    # The kernel's gradient has few outputs and many taps, so its tiles lie the other way.
    taps = min(power_of_two_from(c.taps), block // 8 if for_kernel else 16)
    outputs = min(power_of_two_from(c.outputs), block // taps)
    steps.launch(
        functions_beside(__file__)("correlate"),
        ceil_div(c.outputs, outputs) * (1 if for_kernel else c.rows),
        steps.choice("warps", 4),
        y=y,
        x=x,
        h={**h, "start": c.first_tap},
        padding=c.padding,
        summed=c.rows if for_kernel else 1,
        OUTPUTS=outputs,
        TAPS=taps,
    )


_SPACE = {"block": (1024, 2048, 4096, 8192), "warps": (2, 4, 8)}
for _op, _planner in {
    "correlate": partial(_plan),
    "correlate_grad.signal": partial(_plan, full=True),
    "correlate_grad.kernel": partial(_plan, for_kernel=True),
}.items():
    register_named(_op, triton=[variant("direct", _planner, space=_SPACE)])
