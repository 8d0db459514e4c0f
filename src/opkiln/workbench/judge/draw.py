"""Draw the tensors of a case."""

from __future__ import annotations

from typing import NamedTuple

from opkiln.workbench.judge.deferred import Tensor, torch

# Any float problem may have these kinds of data. There are also "late" and "whole".
DATA = ("normal", "large", "small", "negative")


class Draw(NamedTuple):
    """Calling it gives an input of the case's kind of data, and `out` gives an output."""

    dtype: torch.dtype
    generator: torch.Generator
    data: str
    limit: float | None  # The problem promises that no value is larger.

    def __call__(self, *shape: int) -> Tensor:
        if not self.dtype.is_floating_point:
            bits = self.integers(0, 255, *shape, self.dtype.itemsize, dtype=torch.uint8)
            return bits.view(self.dtype).view(shape)
        x = self.normal(*shape, scale=0.01 if self.data == "small" else 1)
        if self.data == "whole":
            return x.sign().add_(x == 0).mul_(1 + (x.abs() > 1))
        large: float = 10 if self.dtype == torch.float16 else 100  # e^100 overflows float32.
        large = self.limit / 2 if self.limit else large
        if self.data == "negative":
            x = -1.2 * large - min(3, large / 5) * x.abs()
        elif self.data == "large":
            x *= large
        elif self.data == "late":  # The largest values lie at the far end.
            x.view(-1)[-(x.numel() // 16 + 1) :] *= large
        return x.clamp_(-self.limit, self.limit) if self.limit else x

    def normal(self, *shape: int, scale: float = 1) -> Tensor:
        return torch.empty(shape, dtype=self.dtype).normal_(0, scale, generator=self.generator)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype).uniform_(low, high, generator=self.generator)

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Draw whole numbers from `low` to `high`, both included; by default as int32."""
        empty = torch.empty(shape, dtype=dtype or torch.int32)
        return empty.random_(low, high + 1, generator=self.generator)

    def between(self, low: int, high: int) -> int:
        return int(self.integers(low, high, 1))

    def chance(self, probability: float, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator) < probability

    def out(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype)
