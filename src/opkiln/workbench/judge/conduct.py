"""Watch what a solution does to its process, apart from its result."""

import faulthandler
import signal
import threading
from collections import Counter
from typing import Any

import torch

from opkiln.workbench.judge.clock import Clock
from opkiln.workbench.process.worker import off_the_clock


def print_the_stack_when_stopped() -> None:
    """After a crash or at the time limit, the parent finds the solution's line on stderr."""
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)


def watch_triton(launches: Counter[str]) -> None:
    """On a real GPU, count Triton's launches by kernel, and keep its compiler off the clock."""
    import triton
    from triton.runtime.jit import KernelInterface

    subscript = KernelInterface.__getitem__

    def counting(kernel: Any, grid: Any) -> Any:
        launches[getattr(kernel.fn, "__name__", "kernel")] += 1
        return subscript(kernel, grid)

    KernelInterface.__getitem__ = counting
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
