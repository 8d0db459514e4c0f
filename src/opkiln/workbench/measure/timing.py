"""Time several implementations fairly: they take turns, and each gets a median and quartiles."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from opkiln.core import torch_private
from opkiln.sim.report import Report

Job = Callable[[], object]

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 41
_SECONDS_PER_JOB = 0.12
_SECONDS_PER_MODEL = {"cuda": 1.0, "cpu": 12.0}  # A CPU's times vary more.
_SECONDS_PER_BATCH = 0.002
_SLOW_SECONDS = 0.02  # In so long a call, the host's cost and the L2 cache do not show.


class Timing(NamedTuple):
    """The microseconds that one call takes. `low` and `high` are the quartiles."""

    median: float
    low: float
    high: float
    host: float | None = None  # On a GPU, this is what the call costs the calling thread.

    @staticmethod
    def of(samples: Sequence[float], host: float | None = None) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4)
        return Timing(median, low, high, host)


def measure(jobs: Sequence[Job], device: torch.device) -> list[Timing]:
    """Time each job: on a CPU by the wall clock, and on a GPU by events with a cold L2 cache."""
    if device.type == "cpu":
        return [Timing.of(samples) for samples in _wall_clock(jobs, lambda: None, 2000)]
    timings = list(map(_if_slow, jobs))
    if quick := [job for job, timing in zip(jobs, timings, strict=True) if timing is None]:
        # Batches are kept short, so that the launch queue never fills and makes the host wait.
        host = [statistics.median(each) for each in _wall_clock(quick, torch.cuda.synchronize, 100)]
        in_turns = map(Timing.of, _device_clock(quick, host, device), host)
    return [timing or next(in_turns) for timing in timings]


def on_device(jobs: Sequence[Job], device: torch.device, rounds: int = 11) -> list[Timing]:
    """Time jobs on a GPU as `measure` does, but in few rounds, for a sweep over many shapes."""
    for job in jobs:
        job()
    host = [min(_seconds(job, lambda: None) for _ in range(2)) * 1e6 for job in jobs]
    return list(map(Timing.of, _device_clock(jobs, host, device, rounds), host))


def _if_slow(job: Job) -> Timing | None:
    """Time a slow job by three calls after a warm-up, or return None if any call is quick.

    A textbook kernel can take seconds for each call, which is too long for the usual rounds.
    """
    torch.cuda.synchronize()
    seconds: list[float] = []
    while len(seconds) < 4:
        seconds.append(_seconds(job, torch.cuda.synchronize))
        if seconds[-1] < _SLOW_SECONDS:
            return None
    return Timing.of([each * 1e6 for each in seconds[1:]])


def end_to_end(jobs: Sequence[Job], device: torch.device) -> list[Timing]:
    """Time each job by the wall clock, from idle device to idle device, so the host counts too."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    whole: list[Job] = [functools.partial(lambda job: (job(), wait()), job) for job in jobs]
    return list(
        map(
            Timing.of,
            _wall_clock(whole, wait, 1, _SECONDS_PER_MODEL[device.type], 10 * _MOST_ROUNDS),
        )
    )


def _turns(count: int, rounds: int) -> Iterator[int]:
    """Yield the order of the jobs: forwards, then backwards, then again from the next job.

    A job that follows itself finds the host's caches warm, so all must do that equally often.
    """
    for round_number in range(rounds):
        order = [(round_number // 2 + at) % count for at in range(count)]
        yield from order[:: -1 if round_number % 2 else 1]


def _seconds(job: Job, wait: Callable[[], None]) -> float:
    start = time.perf_counter()
    job()
    wait()
    return time.perf_counter() - start


def _wall_clock(
    jobs: Sequence[Job],
    wait: Callable[[], None],
    longest: int,
    budget: float = _SECONDS_PER_JOB,
    most_rounds: int = _MOST_ROUNDS,
) -> list[list[float]]:
    """Return each job's samples in microseconds. A sample averages up to `longest` calls."""
    seconds = [min(_seconds(job, wait), _seconds(job, wait)) for job in jobs]
    batches = [max(1, min(longest, int(_SECONDS_PER_BATCH / each))) for each in seconds]
    per_round = statistics.mean(each * n for each, n in zip(seconds, batches, strict=True))
    rounds = max(_FEWEST_ROUNDS, min(most_rounds, int(budget / per_round)))
    samples: list[list[float]] = [[] for _ in jobs]
    for turn in _turns(len(jobs), rounds):
        job, start = jobs[turn], time.perf_counter()
        for _ in range(batches[turn]):
            job()
        samples[turn].append((time.perf_counter() - start) / batches[turn] * 1e6)
        wait()
    return samples


def l2_evictor(device: torch.device) -> Job:
    """Return a function that empties a GPU's L2 cache, by reading a buffer four times its size.

    Writing the buffer would leave dirty lines, which the timed call would have to write back.
    """
    return torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, device=device).sum


def _device_clock(
    jobs: Sequence[Job], host: list[float], device: torch.device, rounds: int = _MOST_ROUNDS
) -> list[list[float]]:
    """Return each job's samples in microseconds, taken by CUDA events with a cold L2 cache.

    The GPU sleeps before each call until the host has queued all of it, so no launch gap is timed.
    """
    evict_l2 = l2_evictor(device)
    cycles_per_microsecond = 2500  # No card's clock is faster than this.
    events: list[list[tuple[torch.cuda.Event, ...]]] = [[] for _ in jobs]
    naps = [2 * each + 100 for each in host]
    for turn in _turns(len(jobs), rounds):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch_private.cuda_sleep(int(cycles_per_microsecond * naps[turn]))
        evict_l2()
        start.record()
        jobs[turn]()
        end.record()
        events[turn].append((start, end))
        if start.query():  # The GPU woke before the host was done, as it may on a busy machine.
            naps[turn] = min(2 * naps[turn], 2 * host[turn] + 2000)
    torch.cuda.synchronize()
    return [[start.elapsed_time(end) * 1e3 for start, end in pairs] for pairs in events]


def simulated_microseconds(reports: Sequence[Report]) -> float:
    """Add up the time of some BANG C launches: the simulator's estimate, or CNRT's measurement."""
    return sum(
        sum(kernel.estimated_us for kernel in report.kernels) + (report.measured_us or 0.0)
        for report in reports
    )
