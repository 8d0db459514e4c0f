"""Let several processes compile and check at once, but time only when the GPU is theirs alone."""

import concurrent.futures
import fcntl
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

LOCK = Path(tempfile.gettempdir(), f"opkiln-benchmarks-{os.getuid()}.lock")
_MOST_PROCESSES = 16
_BYTES_FOR_EACH = 9 * 2**30


def in_processes(
    prepare: Callable[[Any], Any], time: Callable[[Any, Any], Any], tasks: Sequence[Any]
) -> list[Any]:
    """Return `time(task, prepare(task))` for each task. One process makes both calls."""
    fitting = torch.cuda.get_device_properties(0).total_memory // _BYTES_FOR_EACH
    count = max(1, min(_MOST_PROCESSES, os.cpu_count() or 1, fitting, len(tasks)))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(count, context) as pool:
        shares = [pool.submit(_serve, prepare, time, tasks[at::count]) for at in range(count)]
        return [shares[at % count].result()[at // count] for at in range(len(tasks))]


def _serve(
    prepare: Callable[[Any], Any], time: Callable[[Any, Any], Any], tasks: Sequence[Any]
) -> list[Any]:
    def then_release(result: Any) -> Any:
        if torch.cuda.memory_reserved() > _BYTES_FOR_EACH // 8:
            torch.cuda.empty_cache()
        return result

    with LOCK.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        prepared = [then_release(prepare(task)) for task in tasks]
        torch.cuda.synchronize()
        fcntl.flock(lock, fcntl.LOCK_EX)
        results = list(map(time, tasks, prepared))
        torch.cuda.empty_cache()
        return results
