"""The Triton backend. Triton itself is only ever imported by child processes."""

import torch

from opkiln.backends.runtime import Runtime


def open_runtime(device: torch.device) -> Runtime:
    """Open a GPU, or Triton's interpreter if the tensors are on the CPU."""
    from opkiln.backends.triton.workers import triton_version

    triton_version()  # raises if there is no Triton
    if device.type == "cpu":
        from opkiln.backends.triton.interpreted import InterpretedRuntime

        return InterpretedRuntime()
    from opkiln.backends.triton.runtime import TritonRuntime

    return TritonRuntime(device)
