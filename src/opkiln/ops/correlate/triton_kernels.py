"""The direct sum. A tile has an output in each row and a tap in each column."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, widen


@triton.jit
def correlate(
    y: tl.tuple,
    x: tl.tuple,
    h: tl.tuple,
    padding: tensor,
    summed: tensor,
    OUTPUTS: constexpr,
    TAPS: constexpr,
    INDEX: constexpr,
) -> None:
    """y[i] = sum of x[i + j - padding] h[j], over `summed` rows: all of them for h's gradient."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(y.length, OUTPUTS)
    own_row, output = program // tiles, program % tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = widen(tl.zeros((OUTPUTS, TAPS), y.data.dtype.element_ty))
    reach = padding - program % tiles * OUTPUTS  # the tap with which the first output meets x[0]
    begin, end = tl.maximum(reach - OUTPUTS + 1, 0), tl.minimum(reach + x.length, h.length)
    for row in range(own_row, own_row + summed):
        for first in range(begin, end, TAPS):
            tap = first + tl.arange(0, TAPS)[None, :].to(INDEX)
            at = output[:, None] + tap - padding
            inside = (tap < h.length) & (at >= 0) & (at < x.length)
            samples = tl.load(x.data + locate(row, x) + at * x.step, inside)
            weights = tl.load(h.data + h.start + locate(row, h) + tap * h.step, tap < h.length)
            sums = tl.where(inside, sums + widen(samples) * widen(weights), sums)
    tl.store(y.data + locate(own_row, y) + output * y.step, tl.sum(sums, 1), output < y.length)
