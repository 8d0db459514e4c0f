"""The CPU variants of correlate and its gradients, best first."""

from functools import partial

from opkiln.backends.indexing import INDEX64
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import widened
from opkiln.core.plan import Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.correlate import CORRELATE, KERNEL_GRAD, SIGNAL_GRAD
from opkiln.ops.correlate.correlation import FFT_POINTS, Correlation
from opkiln.ops.reduce import cpu as reduce
from opkiln.ops.reduce.reduction import sum_of_parts

_FEWEST_FFT_TAPS = 160
_LEAST_FFT_WORK = 2**25  # multiplications
# Parts depend on the shape alone, so that the number of threads never changes a result.
_MOST_PARTS = 64
_TAPS_PER_PART = 4096
_MOST_PARTIAL_BYTES = 2**22


def _suits_fft(call: Call) -> bool:
    return Correlation.of(call).favours_fft(_FEWEST_FFT_TAPS, _LEAST_FFT_WORK)


def _plain(kernel: str, call: Call) -> Work:
    c = Correlation.of(call)
    return Work((Launch(c.source("direct.h", kernel), (c.argument,)),))


def _fft(plan: PlanBuilder) -> None:
    c = Correlation.of(plan.call)
    spectra = plan.reserve((1 + 2 * c.sections) * FFT_POINTS * 2, widened(c.dtype))
    plan.add(Launch(c.source("fft.cpp", "correlate_fft"), (c.argument, spectra)))


def _kernel_grad(plan: PlanBuilder) -> None:
    call, c = plan.call, Correlation.of(plan.call)
    part_bytes = c.outputs * widened(c.dtype).itemsize
    most = min(_MOST_PARTS, _MOST_PARTIAL_BYTES // part_bytes)
    parts = max(1, min(most, c.rows * c.taps // _TAPS_PER_PART))
    partials = plan.reserve(parts * part_bytes)
    arguments = (c.argument, partials, INDEX64(parts))
    partial_sums = Launch(c.source("direct.h", "correlate_kernel_grad"), arguments)
    total = sum_of_parts(call.output(), c.dtype, partials, parts, c.outputs)
    plan.add(partial_sums, reduce.launch(total))


_VARIANTS = [
    Variant("fft", PlanBuilder.planner(_fft), suits=_suits_fft),
    Variant("direct", partial(_plain, "correlate_direct")),
    Variant("naive", partial(_plain, "correlate_naive")),
]
register(CORRELATE, SIGNAL_GRAD, cpu=_VARIANTS)
register(KERNEL_GRAD, cpu=[Variant("direct", PlanBuilder.planner(_kernel_grad))])
