"""Backends turn source into a binary and launch it. This module picks one for a device."""

import functools
import importlib
import os
from collections.abc import Callable

import torch

from opkiln.backends.runtime import Runtime
from opkiln.core.errors import OpkilnError, unknown_name

# Each backend's hardware, as a type of torch.device. On CPU tensors the others are simulated.
HARDWARE = {"cuda": "cuda", "triton": "cuda", "bang": "mlu", "cpu": "cpu"}
BACKENDS = tuple(HARDWARE)
_gpu_stand_ins: list[Callable[[str], Runtime]] = []


def resolve_backend(backend: str | None, device: torch.device, where: str) -> str:
    """Return the backend that serves tensors on `device`. `where` starts any error message."""
    if backend is not None and backend not in BACKENDS:
        raise unknown_name("backend", backend, BACKENDS, where)
    if device.type not in ("cuda", "cpu"):
        raise OpkilnError(f"{where}: tensors must be on a cuda device or the cpu, got {device}")
    if backend is not None and device.type not in (HARDWARE[backend], "cpu"):
        raise OpkilnError(
            f"{where}: backend {backend!r} cannot run tensors on {device}; "
            f"move them, or use backend={device.type!r}"
        )
    return backend or device.type


@functools.cache
def runtime_for(backend: str, device: torch.device) -> Runtime:
    """Backends are imported here, on first use, so that importing opkiln touches no device."""
    if _gpu_stand_ins and device.type == "cuda":
        return _gpu_stand_ins[-1](backend)
    return importlib.import_module(f"{__name__}.{backend}").open_runtime(device)


def replace_the_gpu(open_runtime: Callable[[str], Runtime]) -> None:
    """From now on, ask this function for the runtime of each backend on a CUDA device."""
    _gpu_stand_ins.append(open_runtime)


def _after_fork() -> None:
    """A forked child inherits OpenMP's record of its threads, but not the threads."""
    from opkiln.backends.cpu.runtime import leave_the_pool

    leave_the_pool()


def use_threads_again() -> None:
    """Let a forked child use threads, which is safe if its parent has never computed."""
    from opkiln.backends.cpu.runtime import join_the_pool

    join_the_pool()


os.register_at_fork(after_in_child=_after_fork)
