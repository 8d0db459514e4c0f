"""A model to export. With parameters, its graph also holds attention.stats and max_pool2d.taps."""

import torch
import torch.nn.functional as F

import opkiln as ok


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0.5, 1.5, 16))

    def forward(self, x):
        x = ok.rms_norm(x, self.weight, 1e-6)
        return ok.max_pool2d(ok.attention(x, x, x, is_causal=True), 2)


def expected(x):
    x = F.rms_norm(x, (16,), Model().weight, 1e-6)
    return F.max_pool2d(F.scaled_dot_product_attention(x, x, x, is_causal=True), 2)


def example():
    return torch.arange(256.0).sin().view(1, 2, 8, 16)
