"""These modules always run our kernels. Those that PyTorch has too are subclasses of its own."""

from typing import Any

import torch
from torch import Tensor

from opkiln.ops.glu import geglu, swiglu
from opkiln.ops.matmul import linear
from opkiln.ops.max_pool2d import max_pool2d
from opkiln.ops.softmax import softmax

__all__ = ["GEGLU", "Linear", "MaxPool2d", "Softmax", "SwiGLU"]


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class MaxPool2d(torch.nn.MaxPool2d):
    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        return max_pool2d(input, *window, self.ceil_mode, self.return_indices)


class Softmax(torch.nn.Softmax):
    def forward(self, input: Tensor) -> Tensor:
        if self.dim is None:  # This is PyTorch's own deprecated rule for picking a dimension.
            return softmax(input, 0 if input.dim() in (0, 1, 3) else 1)
        return softmax(input, self.dim)


class SwiGLU(torch.nn.Module):
    """Computes `silu(first half) * second half` of the last dimension, or `silu(input) * up`."""

    def forward(self, input: Tensor, up: Tensor | None = None) -> Tensor:
        return swiglu(input, up)


class GEGLU(torch.nn.Module):
    """Computes `first half * gelu(second half)` of the last dimension, or `input * gelu(gate)`."""

    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        return geglu(input, gate)
