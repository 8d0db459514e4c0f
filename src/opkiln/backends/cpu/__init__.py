"""The CPU backend: C++ built at first use, run on the threads of PyTorch."""

import torch

from opkiln.backends.runtime import Runtime


def open_runtime(device: torch.device) -> Runtime:
    from opkiln.backends.cpu.runtime import CpuRuntime

    return CpuRuntime()
