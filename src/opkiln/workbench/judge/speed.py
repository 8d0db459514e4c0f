"""Time an accepted solution beside PyTorch and our own kernel.

Each call gets fresh values at the same addresses, from a seed that the solution cannot guess, and
each result is checked. The rivals run in this process, out of the solution's reach, and in turns.
"""

import secrets
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import opkiln
from opkiln.core.errors import OpkilnError
from opkiln.core.registry import operators
from opkiln.core.signature import Arguments
from opkiln.core.tensors import Shape
from opkiln.dispatch.routes import run
from opkiln.sim.report import Finding
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.clock import Clock, Reading
from opkiln.workbench.judge.problem import Named, Problem, call
from opkiln.workbench.judge.runner import SolutionRunner
from opkiln.workbench.measure import limits, timing
from opkiln.workbench.measure.peers import pytorch_peers
from opkiln.workbench.verify import oracle

ROUNDS = 8  # The first round is a warm-up, which the solution cannot tell from the others.
# A call that takes under this share of the time that the memory needs cannot have moved its data.
_BELOW_THE_FLOOR = 0.4


@dataclass(frozen=True)
class Speed:
    """The microseconds of a whole call, launches and waits included, with a cold L2 cache."""

    case: str
    median_us: float
    low_us: float
    high_us: float
    first_call_us: float
    limit_us: float
    share_of_limit: float
    rivals_us: dict[str, float]
    escaped: bool


class Refused(OpkilnError):
    """A timed call gave a wrong result, or a time that cannot be real."""

    def __init__(self, case: str, message: str, findings: Sequence[Finding] = ()) -> None:
        super().__init__(message)
        self.case, self.findings = case, findings


def measure(runner: SolutionRunner, size: Shape, options: CallOptions, compiled: bool) -> Speed:
    problem, device = runner.problem, torch.device("cuda" if runner.solution.on_gpu else "cpu")
    clock, readings, one = Clock(device), [], torch.ones(1, device=device)
    rivals = _rivals(problem, compiled)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(ROUNDS):
        case = problem.case_of(size, secrets.randbits(62))
        begin = time.perf_counter()
        result = runner.run(case, options, timed=True)
        label = problem.label(case, result.arguments)
        waited_us = (time.perf_counter() - begin) * 1e6
        if not result.ok or not (reading := result.answer.reading):
            raise Refused(label, result.wrong or result.errors[0].message, result.findings)
        if not 0 < reading.microseconds <= waited_us:
            raise Refused(label, f"its process reported a time of {reading.microseconds} us")
        readings.append(reading)
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            # The clock's own work warms PyTorch's call path on the host, so ours is warmed too.
            opkiln.relu(one)
            rival = partial(rivals[name], problem.by_name(result.arguments))
            times[name].append(clock.around(rival).microseconds)
    return summary(label, readings, times, *_limits(problem, result.arguments, device))


def summary(
    label: str,
    readings: Sequence[Reading],
    times: dict[str, list[float]],
    floor: float,
    limit: float,
) -> Speed:
    first, *rest = (reading.microseconds for reading in readings)
    if min(rest) < _BELOW_THE_FLOOR * floor:
        raise Refused(
            label, f"a call took {min(rest):.1f} us, and moving its data takes {floor:.1f}"
        )
    median, low, high, _ = timing.Timing.of(rest)
    rivals = {name: statistics.median(each[1:]) for name, each in times.items()}
    escaped = sum(reading.escaped for reading in readings) > len(readings) // 2
    return Speed(label, median, low, high, first, limit, limit / median, rivals, escaped)


def _rivals(problem: Problem, compiled: bool) -> dict[str, Callable[[Named], object]]:
    """Return PyTorch's solution, and opkiln's where one of our operators serves."""
    if not (binding := problem.binding):
        return {"PyTorch": problem.answer} | (
            {"torch.compile": torch.compile(problem.answer, dynamic=False)} if compiled else {}
        )
    rivals = pytorch_peers(binding.op, compiled)
    rivals["opkiln"] = lambda *arguments: run(binding.op, arguments, None, None)
    return {name: partial(binding.solve, function) for name, function in rivals.items()}


def least_work(problem: Problem, arguments: Arguments) -> tuple[int, int]:
    """Return the bytes that a call must move, and its flops."""
    named = problem.by_name(arguments)
    if binding := problem.binding:
        viewed = call(binding.view, named)
        return limits.cost(binding.op, viewed, oracle.expected_outputs(binding.op, viewed), False)
    moved = arguments if problem.reads_all else [arguments[at] for at in problem.written]
    return sum(x.nbytes for x in moved if torch.is_tensor(x)), 2 * call(problem.work, named)


def _limits(problem: Problem, arguments: Arguments, device: torch.device) -> tuple[float, float]:
    """Return the microseconds that no call can beat, and those that a very good one takes."""
    nbytes, flops = least_work(problem, arguments)
    op = problem.binding.op if problem.binding else operators("matmul")[0]
    bandwidth, flop_rate = limits.rates(op, problem.dtype, nbytes, device)
    peak = max(bandwidth, peak_bandwidth(device)) if device.type == "cuda" else bandwidth
    return nbytes / peak * 1e6, max(nbytes / bandwidth, flops / flop_rate) * 1e6


def peak_bandwidth(device: torch.device) -> float:
    """Return a GPU's rated bytes a second. A measured rate falls while others use the GPU."""
    card = torch.cuda.get_device_properties(device)
    return 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
