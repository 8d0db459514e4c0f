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
from opkiln.core.signature import Arguments
from opkiln.core.tensors import Shape
from opkiln.dispatch.routes import run
from opkiln.sim.report import Finding
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.clock import Clock, Reading
from opkiln.workbench.judge.problem import Problem, ProblemCase
from opkiln.workbench.judge.runner import SolutionRunner
from opkiln.workbench.measure import limits, timing
from opkiln.workbench.measure.peers import pytorch_peers
from opkiln.workbench.verify import oracle

ROUNDS = 8  # The first round is a warm-up, which the solution cannot tell from the others.
# A call that takes under this share of a copy's time cannot have moved its data. Reading alone is
# quicker than copying, but not by this much.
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
    rivals = pytorch_peers(problem.op, compiled)
    rivals["opkiln"] = lambda *arguments: run(problem.op, arguments, None, None)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for turn in range(ROUNDS):
        case = ProblemCase(
            size, "whole" if problem.whole_numbers else "normal", secrets.randbits(62)
        )
        begin = time.perf_counter()
        result = runner.run(case, options, timed=True)
        label, waited_us = (
            problem.label(case, result.arguments),
            (time.perf_counter() - begin) * 1e6,
        )
        if not result.ok or not (reading := result.answer.reading):
            raise Refused(label, result.wrong or result.errors[0].message, result.findings)
        if not 0 < reading.microseconds <= waited_us:
            raise Refused(label, f"its process reported a time of {reading.microseconds} us")
        readings.append(reading)
        for name in list(rivals)[:: -1 if turn % 2 else 1]:
            # The clock's own work warms PyTorch's call path on the host, so ours is warmed too.
            opkiln.relu(one)
            call = partial(_whole, problem, rivals[name], result.arguments)
            times[name].append(clock.around(call).microseconds)
    moving, computing = _limits(problem, result.arguments, device)
    return summary(label, readings, times, moving, max(moving, computing))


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


def _whole(problem: Problem, function: Callable[..., object], arguments: Arguments) -> object:
    return problem.finish(function(*problem.view(*arguments)), *arguments)


def least_work(problem: Problem, arguments: Arguments) -> tuple[int, int]:
    """Return the bytes that a call must move, and its flops."""
    viewed = problem.view(*arguments)
    return limits.cost(problem.op, viewed, oracle.expected_outputs(problem.op, viewed), False)


def _limits(problem: Problem, arguments: Arguments, device: torch.device) -> tuple[float, float]:
    """Return the least microseconds for moving a call's data, and for its arithmetic."""
    nbytes, flops = least_work(problem, arguments)
    bandwidth, flop_rate = limits.rates(problem.op, problem.dtype, nbytes, device)
    return nbytes / bandwidth * 1e6, flops / flop_rate * 1e6
