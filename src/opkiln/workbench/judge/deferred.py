"""PyTorch, imported at its first use, since listing the problems must not wait for it."""

from typing import TYPE_CHECKING, Any

from opkiln.core.late_import import Deferred

if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
    from torch import Tensor
else:
    torch, F, Tensor = Deferred("torch"), Deferred("torch.nn.functional"), Any

Arguments = tuple[Any, ...]
Shape = tuple[int, ...]

__all__ = ["Arguments", "F", "Shape", "Tensor", "torch"]
