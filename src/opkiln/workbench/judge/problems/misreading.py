"""Predict what a solution reads when it indexes a buffer wrongly."""

from __future__ import annotations

from opkiln.workbench.judge.deferred import F, Tensor, torch


def read_at(x: Tensor, index: Tensor) -> Tensor:
    """Return the elements at these flat positions, with NaN for those past the end."""
    return F.pad(x.flatten(), (0, 1), value=torch.nan)[index.clamp(max=x.numel())]


def strided(x: Tensor, rows: int, columns: int, stride: int) -> Tensor:
    return read_at(x, torch.arange(rows)[:, None] * stride + torch.arange(columns))
