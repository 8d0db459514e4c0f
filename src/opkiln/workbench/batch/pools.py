"""A pool runs up to `size` tasks at once, and its `submit` returns a future of the result."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

import torch

from opkiln.core.errors import MissingPackageError, OpkilnError
from opkiln.workbench.batch.task import Task, judged, judged_elsewhere
from opkiln.workbench.process.worker import Worker

_SECONDS_TO_BUILD = 1800
_RETRIES = 5


class LocalPool:
    """Runs tasks in one process for each GPU, so timings are undisturbed, or else for each core."""

    def __init__(self, jobs: int | None, simulate: bool) -> None:
        count = 0 if simulate else torch.cuda.device_count()
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = (visible.split(",") if visible else list(map(str, range(count))))[:count]
        self.size = jobs or count or len(os.sched_getaffinity(0))
        self._environments = [
            {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": gpus[at % count]} if gpus else {})
            for at in range(self.size)
        ]
        self._workers: dict[int, Worker] = {}
        self._free: SimpleQueue[int] = SimpleQueue()
        for place in range(self.size):
            self._free.put(place)
        self._threads = ThreadPoolExecutor(self.size)

    def submit(self, task: Task) -> Future[dict[str, Any]]:
        return self._threads.submit(self._judge, task)

    def _judge(self, task: Task) -> dict[str, Any]:
        place = self._free.get()
        try:
            if place not in self._workers or not self._workers[place].is_alive:
                self._workers[place] = Worker(self._environments[place])
            seconds = _SECONDS_TO_BUILD + 10 * task.settings["seconds"]
            return self._workers[place].ask(seconds, judged, task)
        finally:
            self._free.put(place)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.close()


class RayPool:
    """Runs tasks on a Ray cluster, which runs a task again if its worker dies.

    Every node needs opkiln and a C++ compiler.
    """

    def __init__(self, address: str, jobs: int | None, simulate: bool) -> None:
        try:
            import ray
        except ModuleNotFoundError as error:
            raise MissingPackageError("--ray", "ray", "ray") from error
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            ray.init(address, logging_level="ERROR", log_to_driver=False)
        except (ConnectionError, ImportError, RuntimeError, ValueError) as error:
            raise OpkilnError(f"cannot join the Ray cluster at {address}: {error}") from error
        resources = ray.cluster_resources()
        gpus = 0 if simulate else int(resources.get("GPU", 0))
        # Two tasks are in flight for each worker, so that no worker waits for its next one.
        self.size = jobs or 2 * max(1, gpus or int(resources.get("CPU", 0)))
        # Without max_calls=0, Ray starts a new process for each task that has a GPU.
        task = ray.remote(num_gpus=min(gpus, 1), max_retries=_RETRIES, max_calls=0)
        self._remote = task(judged_elsewhere)
        self.close = ray.shutdown

    def submit(self, task: Task) -> Future[dict[str, Any]]:
        return self._remote.remote(task).future()
