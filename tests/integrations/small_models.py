"""Small models, and checks, that the tests of `accelerate` share."""

import torch
from helpers import random
from torch import nn

import opkiln as ok

X = random(1024, 64)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(64, 512), nn.Linear(64, 512), nn.Linear(512, 64)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def mix(x):
    return (x @ x.mT / 8).softmax(-1) @ x


def block():
    torch.manual_seed(0)
    return nn.Sequential(Mlp(), Calls(mix))


def taken(model):
    return {each.op for each in ok.acceleration_report(model) if each.taken}


def kernels_run(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {e.name.removeprefix("opkiln::") for e in profile.events() if "opkiln::" in e.name}


def assert_alike(ours, theirs, *inputs):
    results = []
    for model in (ours, theirs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        torch.manual_seed(0)
        y = model(*leaves)
        wanted = [*leaves, *model.parameters()]
        grad = random(*y.shape, device=y.device, dtype=y.dtype, seed=9)
        results.append((y, torch.autograd.grad(y, wanted, grad, allow_unused=True)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def as_in_llama(self, x):
    dtype = x.dtype
    x = x.to(torch.float32)
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return self.w * x.to(dtype)


def norm_module(forward):
    module = type("Norm", (nn.Module,), {"forward": forward})()
    module.w, module.eps = nn.Parameter(random(512)), 0.5
    return module
