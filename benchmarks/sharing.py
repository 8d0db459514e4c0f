"""Let several processes compile and check at once, but time only when the GPU is theirs alone."""

import concurrent.futures
import fcntl
import json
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
    prepare: Callable[[Any], Any],
    time: Callable[[Any, Any], Any],
    tasks: Sequence[Any],
    journal: Path = Path(os.devnull),
) -> list[Any]:
    """Return `time(task, prepare(task))` for each task. One process makes both calls.

    Each result is also added to `journal` as a line of JSON, for a long run that may be cut short.
    """
    fitting = torch.cuda.get_device_properties(0).total_memory // _BYTES_FOR_EACH
    count = max(1, min(_MOST_PROCESSES, os.cpu_count() or 1, fitting, len(tasks)))
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(count, context) as pool:
        shares = [
            pool.submit(_serve, prepare, time, tasks[at::count], journal) for at in range(count)
        ]
        return [shares[at % count].result()[at // count] for at in range(len(tasks))]


def _serve(
    prepare: Callable[[Any], Any],
    time: Callable[[Any, Any], Any],
    tasks: Sequence[Any],
    journal: Path,
) -> list[Any]:
    def then_release(result: Any) -> Any:
        if torch.cuda.memory_reserved() > _BYTES_FOR_EACH // 8:
            torch.cuda.empty_cache()
        return result

    with LOCK.open("a") as lock, journal.open("a") as lines:
        fcntl.flock(lock, fcntl.LOCK_SH)
        prepared = [then_release(prepare(task)) for task in tasks]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_EX)
        results = []
        for result in map(time, tasks, prepared):
            results.append(result)
            print(json.dumps(result), file=lines, flush=True)
        torch.cuda.empty_cache()
        return results
