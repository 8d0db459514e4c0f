"""Seeded tensors in awkward layouts, for the test cases and workloads of a contract."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from opkiln.core.dtypes import widened

INF, NAN = math.inf, math.nan


@dataclass(frozen=True)
class Samples:
    dtype: torch.dtype
    generator: torch.Generator

    @staticmethod
    def seeded(dtype: torch.dtype, device: str | torch.device = "cpu", seed: int = 0) -> "Samples":
        return Samples(dtype, torch.Generator(device).manual_seed(seed))

    @property
    def device(self) -> torch.device:
        return self.generator.device

    def of(self, dtype: torch.dtype) -> "Samples":
        return replace(self, dtype=dtype)

    def random(self, *shape: int, scale: float = 1.0) -> torch.Tensor:
        """Draw normal numbers if the dtype has floating-point arithmetic, else random bits."""
        dtype = self.dtype
        if dtype == torch.bool:
            return self.of(torch.uint8).random(*shape) > 127
        if dtype.is_complex:
            return torch.view_as_complex(self.of(dtype.to_real()).random(*shape, 2, scale=scale))
        if dtype.is_floating_point and dtype.itemsize > 1:
            values = torch.empty(shape, dtype=dtype, device=self.device)
            return values.normal_(0.0, scale, generator=self.generator)
        if widened(dtype) != dtype:  # PyTorch cannot draw FP8 directly
            return self.of(widened(dtype)).random(*shape, scale=scale).to(dtype)
        bits = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device=self.device)
        return bits.random_(generator=self.generator).view(dtype).view(shape)

    def repeated(self, values: Sequence[float]) -> torch.Tensor:
        """Repeat the values, so that each meets several vector lanes and the tail."""
        return torch.tensor(list(values) * 19, dtype=self.dtype, device=self.device)

    def extremes(self) -> torch.Tensor:
        """Give finite numbers from the smallest to the largest, of both signs, and zero."""
        limits = torch.finfo(self.dtype)
        sizes = [limits.tiny, 1e-3, 1.0, 12.0, 17.0, 88.5, 100.0, 720.0, 1e4, limits.max]
        return self.repeated([0.0, *sizes, *(-size for size in sizes)])

    def non_finite(self) -> torch.Tensor:
        return self.repeated([NAN, -0.0, INF, 2.0, -INF, 0.0, -3.0])

    def shifted(self, *shape: int, by: int = 1) -> torch.Tensor:
        """Draw a contiguous tensor that starts `by` elements past an aligned address."""
        return self.random(math.prod(shape) + 2 * by)[by:-by].view(shape)

    def gapped(self, *shape: int, gap: int = 3) -> torch.Tensor:
        """Draw rows with gaps between them. Gaps of floats hold NaN, so a stray read shows."""
        wide = self.random(*shape[:-1], shape[-1] + gap)
        if self.dtype.is_floating_point and self.dtype.itemsize > 1:
            wide[..., -gap:] = NAN
        return wide[..., :-gap]

    def layouts(self, *shape: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield a tensor of `shape` in each of the layouts that kernels get wrong."""
        backwards = range(len(shape) - 1, -1, -1)
        yield "contiguous", self.random(*shape)
        yield "misaligned", self.shifted(*shape)
        yield "gapped rows", self.gapped(*shape)
        yield "every other element", self.random(*shape[:-1], 2 * shape[-1])[..., ::2]
        yield "permuted", self.random(*reversed(shape)).permute(*backwards)
        yield "expanded", self.random(*shape[1:]).expand(shape)
