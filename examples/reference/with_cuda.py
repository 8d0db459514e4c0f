"""A solution to problem.py, as a PyTorch extension."""

import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
__global__ void silu_kernel(float* y, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] /= 1 + expf(-y[i]);
}

void silu(torch::Tensor y) {
  silu_kernel<<<(y.numel() + 255) / 256, 256>>>(y.data_ptr<float>(), y.numel());
}
"""
extension = load_inline("silu", "void silu(torch::Tensor y);", SOURCE, functions=["silu"])


class ModelNew(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear = torch.nn.Linear(inputs, outputs)

    def forward(self, x):
        extension.silu(y := self.linear(x))
        return y
