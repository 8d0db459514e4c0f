"""The host's side of dropout. backends/include/dropout.h explains the draws."""

import torch

from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import TensorInfo


def draw_seed(device: torch.device) -> torch.Tensor:
    """The seed stays on the device, so that each replay of a CUDA graph draws a new one."""
    return torch.randint(2**63 - 1, (), device=device)


def check_dropout(rate: float, seed: TensorInfo | None) -> None:
    if not 0 <= rate <= 1:
        raise OpkilnError(f"dropout_p must be from 0 to 1, got {rate}")
    if rate and (seed is None or seed.shape != ()):
        raise OpkilnError("dropout needs a seed, which is a 0-d tensor")


def drop_threshold(rate: float) -> int:
    """An element is dropped if its 16 random bits are less than this."""
    return min(round(rate * 2**16), 2**16 - 1)


def keep_scale(rate: float) -> float:
    return 1 / (1 - rate) if rate < 1 else 0.0
