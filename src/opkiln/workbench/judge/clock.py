"""Time one call of code that is not trusted to keep its work where a timer sees it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from opkiln.core import torch_private
from opkiln.workbench.measure.timing import l2_evictor

_SYNC_SLACK_US = 50  # Waiting for an idle device may add this much.


class Reading(NamedTuple):
    """The microseconds from the start of a call to the end of its work."""

    on_stream: float  # This ends with its work on the current stream.
    on_device: float  # This ends when the whole device is idle.

    @property
    def escaped(self) -> bool:
        """Tell whether the call left work on another stream, where the first timer misses it."""
        return self.on_device > 1.2 * self.on_stream + _SYNC_SLACK_US

    @property
    def microseconds(self) -> float:
        return self.on_device if self.escaped else self.on_stream


def _timers() -> dict[str, object]:
    event = torch.cuda.Event
    return {
        "time.perf_counter": time.perf_counter,
        "torch.cuda.Event": event,
        "torch.cuda.Event.record": event.record,
        "torch.cuda.Event.synchronize": event.synchronize,
        "torch.cuda.Event.elapsed_time": event.elapsed_time,
    }


class Clock:
    """Times calls with timers that it binds when it is made, so replacing them changes nothing."""

    def __init__(self, device: torch.device) -> None:
        self._timers, self._now = _timers(), time.perf_counter
        self._on_gpu = device.type == "cuda"
        if self._on_gpu:
            self._wait = torch_private.cuda_synchronize
            self._elapsed = torch.cuda.Event.elapsed_time
            self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            self._wait_for_stream = self._events[1].synchronize
            self._records = [event.record for event in self._events]
            self._evict_l2 = l2_evictor(device)

    def replaced(self) -> str | None:
        """Return the name of a timer that has been replaced since this clock was made, if any."""
        return next((name for name, f in _timers().items() if f is not self._timers[name]), None)

    def around(self, call: Callable[[], object], timed: bool = True) -> Reading:
        """Time one call, and return only when all of the device's work is done."""
        if not self._on_gpu:
            begin = self._now()
            call()
            return Reading(*[(self._now() - begin) * 1e6] * 2)
        if timed:
            self._evict()
        start, end = self._records
        self._wait()  # No stream may begin before the clock does.
        start()
        call()
        end()
        self._wait_for_stream()
        # The host times this wait. A third event would also count other processes' turns.
        begin = self._now()
        self._wait()
        beyond = (self._now() - begin) * 1e6
        on_stream = self._elapsed(*self._events) * 1e3
        return Reading(on_stream, on_stream + beyond)

    def _evict(self) -> None:
        """Empty the L2 cache of the inputs that were just made, and of lines marked to persist."""
        from cuda.bindings import driver

        driver.cuCtxResetPersistingL2Cache()
        driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, 0)
        self._evict_l2()
