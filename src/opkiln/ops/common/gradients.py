"""What the gradients of broadcasting operators share."""

from torch import Tensor

from opkiln.core.contract import Backward, Terms
from opkiln.core.tensors import Shape
from opkiln.ops.reduce import SUM


def sum_to_shape(b: Backward, grad: Tensor, shape: Shape) -> Tensor:
    """Return the gradient of a tensor of `shape` that was broadcast to the shape of `grad`."""
    padded = (1,) * (grad.dim() - len(shape)) + shape
    dims = tuple(dim for dim, size in enumerate(padded) if size != grad.shape[dim])
    summed: Tensor = b.run(SUM, grad, dims, True) if dims else grad
    return summed if summed.dim() == len(shape) else summed.view(shape)


def broadcast_terms(size: Tensor, x: Tensor) -> Terms:
    """Return the terms of x's gradient, from their sizes at the shape that x was broadcast to."""
    return Terms(size.sum_to_size(x.shape), size.numel() // max(x.numel(), 1))
