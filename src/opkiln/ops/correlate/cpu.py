"""The CPU variants of correlate and its gradients, best first."""

from functools import partial

from opkiln.backends.indexing import INDEX64
from opkiln.core.dtypes import widened
from opkiln.core.plan import Launch, Work
from opkiln.core.registry import Call, Variant
from opkiln.ops.correlate.correlation import FFT_POINTS, Correlation
from opkiln.ops.reduce import cpu as reduce
from opkiln.ops.reduce.reduction import sum_of_parts

_FEWEST_FFT_TAPS = 160
_LEAST_FFT_WORK = 2**25  # multiplications
# Parts depend on the shape alone, so that the number of threads never changes a result.
_MOST_PARTS = 64
_TAPS_PER_PART = 4096
_MOST_PARTIAL_BYTES = 2**22


def variants(full: bool) -> list[Variant]:
    def suits_fft(call: Call) -> bool:
        return Correlation.of(call, full).favours_fft(_FEWEST_FFT_TAPS, _LEAST_FFT_WORK)

    return [
        Variant("fft", partial(_fft, full), suits=suits_fft),
        Variant("direct", partial(_plain, "correlate_direct", full)),
        Variant("naive", partial(_plain, "correlate_naive", full)),
    ]


def _plain(kernel: str, full: bool, call: Call) -> Work:
    c = Correlation.of(call, full)
    return Work((Launch(c.source("direct.h", kernel), (c.argument,)),))


def _fft(full: bool, call: Call) -> Work:
    c = Correlation.of(call, full)
    launch = Launch(c.source("fft.cpp", "correlate_fft"), (c.argument, call.scratch()))
    return Work((launch,), ((1 + 2 * c.sections) * FFT_POINTS * 2 * widened(c.dtype).itemsize,))


def _kernel_grad(call: Call) -> Work:
    c = Correlation.of(call, for_kernel=True)
    part_bytes = c.outputs * widened(c.dtype).itemsize
    most = min(_MOST_PARTS, _MOST_PARTIAL_BYTES // part_bytes)
    parts = max(1, min(most, c.rows * c.taps // _TAPS_PER_PART))
    arguments = (c.argument, call.scratch(), INDEX64(parts))
    partial_sums = Launch(c.source("direct.h", "correlate_kernel_grad"), arguments)
    total = sum_of_parts(call.output(), c.dtype, call.scratch(), parts, c.outputs)
    return Work((partial_sums, reduce.launch(total)), (parts * part_bytes,))


KERNEL_GRAD = [Variant("direct", _kernel_grad)]
