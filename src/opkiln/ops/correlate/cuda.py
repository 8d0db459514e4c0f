"""The CUDA variants of correlate and its gradients, best first."""

import torch

from opkiln.backends.indexing import INDEX64, ceil_div, power_of_two_from
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import widened
from opkiln.core.plan import NULL, Argument, Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.correlate import CORRELATE, KERNEL_GRAD, SIGNAL_GRAD
from opkiln.ops.correlate.correlation import FFT_POINTS, Correlation
from opkiln.ops.reduce import cuda as reduce
from opkiln.ops.reduce.reduction import sum_of_parts

THREADS = 128
_OUTPUTS = 12  # kOutputs in tiled.cu
_REDO_THREADS = 32  # small tiles, so that little is redone and it spreads over the device
_FEWEST_FFT_TAPS = 176
_LEAST_FFT_WORK = 2**27  # multiplications; below it two more launches cost more than they save
_MOST_PARTIAL_BYTES = 2**22


def _suits_fft(call: Call) -> bool:
    return Correlation.of(call).favours_fft(_FEWEST_FFT_TAPS, _LEAST_FFT_WORK)


def _naive(call: Call) -> Work:
    c = Correlation.of(call)
    grid = (ceil_div(c.rows * c.outputs, 256), 1, 1)
    return Work(
        (Launch(c.source("naive.cu", "correlate_naive"), (c.argument,), grid, (256, 1, 1)),)
    )


def _tiled(c: Correlation, threads: int, redo: Argument) -> Launch:
    grid = (c.rows * ceil_div(c.outputs, threads * _OUTPUTS), 1, 1)
    source = c.source("tiled.cu", "correlate_tiled", threads)
    return Launch(source, (c.argument, redo), grid, (threads, 1, 1))


def _direct(call: Call) -> Work:
    c = Correlation.of(call)
    fills = c.rows * c.outputs >= 2 * call.target.processors * THREADS * _OUTPUTS
    threads = THREADS if fills and c.outputs >= THREADS * _OUTPUTS else 32
    return Work((_tiled(c, threads, NULL),))


def _fft(plan: PlanBuilder) -> None:
    c = Correlation.of(plan.call)
    spectra = plan.reserve(2 * c.sections * FFT_POINTS, torch.complex64)
    marks = plan.reserve(c.rows * ceil_div(c.outputs, _REDO_THREADS * _OUTPUTS), torch.int32)
    block = (FFT_POINTS // 16, 1, 1)
    redo = _tiled(c, _REDO_THREADS, marks)
    prepare = Launch(
        c.source("fft.cu", "correlate_spectra"),
        (c.argument, spectra, marks, INDEX64(redo.grid[0])),
        (c.sections, 2, 1),
        block,
    )
    transform = Launch(
        c.source("fft.cu", "correlate_fft", _REDO_THREADS * _OUTPUTS, c.sections == 1),
        (c.argument, spectra, marks),
        (c.rows * ceil_div(c.outputs, 2 * c.hop), 2, 1),
        block,
    )
    plan.add(prepare, transform, redo)


def _kernel_grad(plan: PlanBuilder) -> None:
    call, c = plan.call, Correlation.of(plan.call)
    lanes = min(THREADS, power_of_two_from(ceil_div(c.outputs, _OUTPUTS)))
    groups, tiles = THREADS // lanes, ceil_div(c.outputs, lanes * _OUTPUTS)
    stretch = min(384, _OUTPUTS * lanes)
    part_bytes = groups * c.outputs * widened(c.dtype).itemsize
    steps = c.rows * ceil_div(c.taps, groups * stretch)
    blocks = max(
        1, min(steps, 8 * call.target.processors // tiles, _MOST_PARTIAL_BYTES // part_bytes)
    )
    partials = plan.reserve(blocks * part_bytes)
    partial_sums = Launch(
        c.source("tiled.cu", "correlate_kernel_grad", THREADS, lanes, stretch),
        (c.argument, partials),
        (tiles, blocks, 1),
        (THREADS, 1, 1),
    )
    total = sum_of_parts(call.output(), c.dtype, partials, blocks * groups, c.outputs)
    plan.add(partial_sums, reduce.tuned(total))


_FFT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_FFT = Variant("fft", PlanBuilder.planner(_fft), suits=_suits_fft, dtypes=_FFT_DTYPES)
register(CORRELATE, SIGNAL_GRAD, cuda=[_FFT, Variant("tiled", _direct), Variant("naive", _naive)])
register(KERNEL_GRAD, cuda=[Variant("tiled", PlanBuilder.planner(_kernel_grad))])
