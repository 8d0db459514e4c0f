"""The Triton variant of correlate and of its two gradients."""

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.triton.steps import TritonSteps, functions_beside, variant
from opkiln.dispatch import register
from opkiln.ops.correlate import CORRELATE, KERNEL_GRAD, SIGNAL_GRAD
from opkiln.ops.correlate.correlation import Correlation


def _plan(steps: TritonSteps) -> None:
    for_kernel = steps.call.op is KERNEL_GRAD
    c, block = Correlation.of(steps.call), steps.choice("block", 8192)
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
register(CORRELATE, SIGNAL_GRAD, KERNEL_GRAD, triton=[variant("direct", _plan, space=_SPACE)])
