"""Find the tensors among a call's arguments or results."""

from typing import Any

from torch import Tensor

from opkiln.core import torch_private


def tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors in nested tuples, lists and dictionaries, in order."""
    return [x for x in torch_private.tree_leaves(values) if isinstance(x, Tensor)]
