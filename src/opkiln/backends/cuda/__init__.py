"""The CUDA backend: NVRTC makes a cubin, and the driver API launches it."""

import torch

from opkiln.backends.runtime import Runtime


def open_runtime(device: torch.device) -> Runtime:
    """Open a GPU, or the simulator if the tensors are on the CPU."""
    if device.type == "cpu":
        from opkiln.backends.cuda.simulated import SimulatedCuda

        return SimulatedCuda()
    from opkiln.backends.cuda.runtime import CudaRuntime

    return CudaRuntime(device)
