"""The Triton backend. Triton itself is only ever imported by child processes."""

import os
import sys

import torch

from opkiln.backends.runtime import Runtime
from opkiln.core.errors import OpkilnError


def open_runtime(device: torch.device) -> Runtime:
    """Open a GPU, or Triton's interpreter if the tensors are on the CPU."""
    from opkiln.backends.triton.workers import triton_version

    triton_version()  # raises if there is no Triton
    if device.type == "cpu":
        from opkiln.backends.triton.interpreted import InterpretedRuntime

        return InterpretedRuntime()
    from opkiln.backends.triton.runtime import TritonRuntime

    return TritonRuntime(device)


def enter_interpreter() -> None:
    """From now on this whole process interprets Triton kernels, with our corrections.

    This is for a child that runs a user's own kernels on CPU tensors. There is no way back.
    """
    from opkiln.backends.triton.workers import triton_version

    triton_version()
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise OpkilnError("Triton's interpreter must be entered before Triton is imported")
    os.environ["TRITON_INTERPRET"] = "1"
    from opkiln.backends.triton.child import corrections

    corrections.install()
