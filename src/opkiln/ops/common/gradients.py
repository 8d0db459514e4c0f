"""What the gradients of several operators share."""

from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Terms
from opkiln.core.errors import OpkilnError
from opkiln.core.signature import Arguments
from opkiln.core.tensors import Shape
from opkiln.dispatch.subclasses import has_own_meaning
from opkiln.ops.reduce import SUM


def is_for_training(tensors: Arguments, out: Any) -> bool:
    """Tell whether a call should go to an overload that saves what suits its gradient best."""
    if out is None and torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                return not any(map(has_own_meaning, tensors))
    return False


def only_first_gradient(b: Backward, op: str) -> Tensor:
    """Return the gradient of the first output, where the others are statistics for the gradient."""
    if any(each is not None for each in b.grads[1:]):
        raise OpkilnError(f"{op}: the statistics have no gradient")
    return b.grads[0]


def sum_to_shape(b: Backward, grad: Tensor, shape: Shape) -> Tensor:
    """Return the gradient of a tensor of `shape` that was broadcast to the shape of `grad`."""
    padded = (1,) * (grad.dim() - len(shape)) + shape
    dims = tuple(dim for dim, size in enumerate(padded) if size != grad.shape[dim])
    summed: Tensor = b.run(SUM, grad, dims, True) if dims else grad
    return summed if summed.dim() == len(shape) else summed.view(shape)


def broadcast_terms(size: Tensor, x: Tensor) -> Terms:
    """Return the terms of x's gradient, from their sizes at the shape that x was broadcast to."""
    return Terms(size.sum_to_size(x.shape), size.numel() // max(x.numel(), 1))
