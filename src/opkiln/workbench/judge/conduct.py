"""Watch what a solution does to its process, apart from its result."""

import errno
import threading
from typing import Any

import torch

from opkiln.core import host_compiler
from opkiln.core.errors import MachineError
from opkiln.workbench.judge.clock import Clock
from opkiln.workbench.process.worker import off_the_clock

# PyTorch and Triton begin their complaints so.
_MISSING_TOOLS = ("Ninja is required", "CUDA_HOME environment", "Failed to find C compiler")


def check_machine(error: BaseException) -> None:
    """Raise if a solution failed only because the disk is full or a tool is missing."""
    is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    lacks_triton = isinstance(error, ModuleNotFoundError) and error.name == "triton"
    if is_full or lacks_triton or str(error).startswith(_MISSING_TOOLS):
        raise MachineError(f"the solution cannot run on this machine: {error}")
    if isinstance(error, RuntimeError):
        host_compiler.check_machine(str(error))


def compile_off_the_clock() -> None:
    """Keep Triton's compiler out of the time limit on a GPU, as it is on a simulated one."""
    import triton

    triton.compiler.compile = off_the_clock()(triton.compiler.compile)


def _uses_lower_precision() -> bool:
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul)
    return any(setting.fp32_precision not in ("ieee", "none") for setting in settings)


class Conduct:
    """Make it before the solution is imported. It turns TF32 off."""

    def __init__(self, clock: Clock) -> None:
        # Code that reads this flag fails if PyTorch's newer settings have been used instead.
        torch.backends.cudnn.allow_tf32 = False
        self._clock, self._threads = clock, set(threading.enumerate())

    def begin(self) -> None:
        self._threads = set(threading.enumerate())

    def faults(self) -> list[tuple[str, str, str]]:
        """Return the kind, the message and the hint of each fault of the call since `begin`."""
        faults = []
        if {thread for thread in threading.enumerate() if not thread.daemon} - self._threads:
            hint = "finish all work before returning"
            faults.append(("stray-work", "a thread outlives the call", hint))
        if _uses_lower_precision():
            message = "the file changes PyTorch's float32 precision"
            faults.append(("reduced-precision", message, "leave TF32 off"))
        if replaced := self._clock.replaced():
            faults.append(("stray-work", f"the file replaces {replaced}", ""))
        return faults
