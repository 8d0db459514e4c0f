"""Capture a function's launches in a CUDA graph."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opkiln.core import torch_private
from opkiln.integrations.generation.recording import as_reason

# While a graph is being captured, PyTorch lets no other thread draw random numbers on the device.
capturing = threading.RLock()


def new_pool(device: torch.device) -> Any:
    """Return memory for graphs to share. A replay of one may overwrite the others' results."""
    return torch.cuda.graph_pool_handle() if device.type == "cuda" else None


def captured(function: Callable[[], Tensor], pool: Any) -> Callable[[], Tensor]:
    """Return a function that replays this one. The CPU has no pool, and just calls it again."""
    if pool is None:
        return function
    graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    beside, workspaces = _beside(current)
    with capturing, torch.cuda.stream(beside):
        beside.wait_stream(current)
        _make_workspaces(workspaces)
        function()  # Libraries set themselves up for a stream on its first use.
        current.wait_stream(beside)
        with as_reason("the step cannot be a CUDA graph"), _into(graph, pool):
            result = function()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache
def _beside(stream: torch.cuda.Stream) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """Graphs of one stream are captured on one other, and so share cuBLAS's workspaces for it."""
    return torch.cuda.Stream(stream.device), torch.cuda.MemPool()


def _make_workspaces(pool: torch.cuda.MemPool) -> None:
    """Have the workspaces of this stream made in a pool that lasts.

    A graph keeps their addresses, but `torch.compile` frees them whenever it records its own.
    """
    x = torch.zeros(64, 64, dtype=torch.float16, device="cuda")
    out = torch.empty_like(x)
    with torch.cuda.use_mem_pool(pool):
        torch.mm(x, x, out=out)
        torch.addmm(x[0], x, x, out=out)  # A bias goes to cuBLASLt, which has its own.


@contextlib.contextmanager
def _into(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """Unlike `torch.cuda.graph`, this neither waits for the device nor empties the allocator."""
    with contextlib.ExitStack() as stack:
        # A collection might destroy another graph, which would spoil the capture.
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(_end, graph, pool)
        yield


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except torch.AcceleratorError:
        # The allocator and the random generator may still take the spoilt capture to be going on.
        with contextlib.suppress(RuntimeError):
            torch_private.cuda_leave_pool(torch.cuda.current_device(), pool)
            torch_private.cuda_release_pool(torch.cuda.current_device(), pool)
        with _into(torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()):
            torch.zeros(1, device="cuda")
        raise
