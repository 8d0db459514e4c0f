"""The three correlations behind the operator and its gradients, as the struct in correlation.h."""

from dataclasses import dataclass

import torch

from opkiln.backends.indexing import INDEX64, Index, Space, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Source, Struct, instance, struct
from opkiln.ops.correlate import KERNEL_GRAD, SIGNAL_GRAD

FFT_POINTS = 4096  # kPoints in fft.h


@dataclass(frozen=True)
class Correlation:
    kind: str
    argument: Struct
    dtype: torch.dtype
    rows: int
    outputs: int
    taps: int
    samples: int
    padding: int
    first_tap: int  # its offset
    # Of y, x and h.
    slots: tuple[int, int, int]
    steps: tuple[int, int, int]
    batch: Space

    @staticmethod
    def of(call: Call) -> "Correlation":
        # The signal's gradient is a full correlation: it pads x, and runs through h backwards.
        full, for_kernel = call.op is SIGNAL_GRAD, call.op is KERNEL_GRAD
        x_name, h_name = "grad" if full else "signal", "grad" if for_kernel else "kernel"
        slots = call.slot("out"), call.slot(x_name), call.slot(h_name)
        y, x, h = (call.tensors[slot] for slot in slots)
        taps, none = h.shape[-1], (0,) * (x.rank - 1)
        y_rows, h_rows = (none, h.strides[:-1]) if for_kernel else (y.strides[:-1], none)
        batch = Space.of(x.shape[:-1], y_rows, x.strides[:-1], h_rows, by=1)
        index = Index.covering(call.tensors) if call.target.backend == "cuda" else INDEX64
        batch_type, batch_argument = batch.encode(index)
        backwards = (-h.strides[-1], (taps - 1) * h.strides[-1]) if full else (h.strides[-1], 0)
        padding = taps - 1 if full else 0
        sizes = index(y.shape[-1], x.shape[-1], taps, padding)
        argument = struct(
            *map(Buffer, slots),
            batch_argument,
            sizes,
            index(y.strides[-1], x.strides[-1], *backwards),
        )
        kind = instance("Correlation", cpp_type(y.dtype), batch_type)
        counts = batch.count, y.shape[-1], taps, x.shape[-1], padding, backwards[1]
        steps = y.strides[-1], x.strides[-1], backwards[0]
        return Correlation(kind, argument, y.dtype, *counts, slots, steps, batch)

    def source(self, file: str, kernel: str, *parameters: object) -> Source:
        return sources_beside(__file__)(file, kernel, *parameters, self.kind)

    @property
    def sections(self) -> int:
        """The pieces that the FFT cuts the kernel into, as `Sections` in fft.h has them."""
        return ceil_div(self.taps, FFT_POINTS // 2 + 1)

    @property
    def hop(self) -> int:
        """The outputs that one transform gives."""
        return FFT_POINTS + 1 - ceil_div(self.taps, self.sections)

    def favours_fft(self, fewest_taps: int, least_work: int) -> bool:
        """`fewest_taps` is where the FFT breaks even on a long signal."""
        direct = self.outputs * self.taps
        fft = ceil_div(self.outputs, 2 * self.hop) * FFT_POINTS * (self.sections + 1) * fewest_taps
        return direct >= fft and direct * self.rows >= least_work
