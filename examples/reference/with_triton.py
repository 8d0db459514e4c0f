"""A solution to problem.py. Its weights match because it draws the same ones in the same order."""

import torch
import triton
import triton.language as tl


@triton.jit
def silu(y, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(y + at, at < count)
    tl.store(y + at, x * tl.sigmoid(x), at < count)


class ModelNew(torch.nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.linear = torch.nn.Linear(in_features, out_features)

    def forward(self, x):
        y = self.linear(x)
        silu[(triton.cdiv(y.numel(), 1024),)](y, y.numel(), BLOCK=1024)
        return y
