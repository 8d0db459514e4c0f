"""A simulated GPU in the place of PyTorch's `cuda` device, for scripts that are not changed.

Tensors on it are CUDA tensors to PyTorch, in Python and in C++, and lie in the simulator's device
memory. PyTorch's own operators compute on the CPU. Extensions run in the CUDA simulator, and Triton
kernels are compiled for the card and then interpreted.
"""

import importlib
import os
from collections.abc import Callable

from opkiln.core.errors import OpkilnError
from opkiln.core.late_import import once_imported
from opkiln.sim.cuda.cards import CARDS, DEFAULT_ARCH
from opkiln.sim.cuda.effort import Series
from opkiln.sim.report import Finding
from opkiln.workbench.user_code.gpu.state import SimulatedGpu

_installed: list[SimulatedGpu] = []


def simulated_gpu() -> SimulatedGpu | None:
    """Return this process's simulated GPU, if it has one."""
    return _installed[0] if _installed else None


def simulate_gpu(
    arch: int | None = None, check: bool = True, seed: int = 0, is_hidden: bool = False
) -> SimulatedGpu:
    """Give this process a simulated `cuda` device, in the place of any real one, for good.

    Call it before the user's code is imported. A later call returns the same device. A hidden
    device holds tensors, but `torch.cuda.is_available()` stays False and nothing else is replaced.
    """
    import torch

    from opkiln.workbench.user_code.gpu import torch_device

    if not (gpu := simulated_gpu()):
        if torch.cuda.is_initialized() or (is_hidden and torch.cuda.is_available()):
            raise OpkilnError(
                "a GPU cannot be simulated in a process that uses a real one; "
                "pass CUDA tensors, or start Python with `opkiln run --sim`"
            )
        gpu = SimulatedGpu(CARDS[arch or DEFAULT_ARCH], check, seed)
        torch_device.install(gpu)
        _installed.append(gpu)
    if gpu.is_hidden and not is_hidden:
        gpu.is_hidden, gpu.card = False, CARDS[arch or gpu.card.arch]
        _install("cuda_api", gpu)
        _install("own_operators", gpu)
        once_imported("torch.utils.cpp_extension", lambda: _install("extensions", gpu))
        once_imported("triton", lambda: _install("triton.driver", gpu))
    elif not is_hidden and arch not in (None, gpu.card.arch):
        raise OpkilnError(f"this process already simulates sm_{gpu.card.arch}, not sm_{arch}")
    return gpu


def simulate_gpu_on_import(
    on_news: Callable[[Finding | str], None],
    arch: int | None = None,
    check: bool = True,
    seed: int = 0,
    file_name: Callable[[str], str] = str,
    on_series: Callable[[Series], None] | None = None,
) -> None:
    """Simulate a GPU from the moment that the user's code imports PyTorch or Triton, if it does."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # A test of the parent process is none of this one.

    def simulate() -> None:
        gpu = simulate_gpu(arch, check, seed)
        gpu.on_news, gpu.file_name, gpu.goes_on = on_news, file_name, True
        gpu.on_series = on_series

    once_imported("torch", simulate)
    once_imported("triton", lambda: importlib.import_module("torch"))


def _install(part: str, gpu: SimulatedGpu) -> None:
    importlib.import_module(f"{__name__}.{part}").install(gpu)
