"""Decide how much of a large case runs where there is no GPU. Work is counted, and never timed."""

import contextlib
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch

from opkiln.core.signature import Arguments
from opkiln.workbench.judge.problem import Problem, call
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.support.tensors import tensors_in
from opkiln.workbench.user_code.gpu.state import SimulatedGpu, every_program
from opkiln.workbench.verify.accuracy import same_bits

# How much of a call ran: all, some blocks of its only launch, or a part that leaves no result.
Extent = Literal["whole", "sampled", "stopped"]

CUDA_WORK = 1 << 29  # This counts accesses of a word, and the switches between threads.
_TRITON_WORK = 1 << 15  # This counts the interpreter's operations.
_ELEMENTS_IN_AN_OPERATION = 1 << 13
_SAMPLED_PROGRAMS = 6
# A case with more elements and multiply-adds than this is large. A smaller one runs to its end.
_LARGE = {"triton": 1 << 12, "cuda": 1 << 15}
_MOST_WORK, _MOST_BYTES_IN_A_FLOAT_TENSOR, _MOST_BYTES = 1 << 28, 200_000_000, 1 << 30


def is_large(problem: Problem, arguments: Arguments, solution: Solution) -> bool:
    size = sum(x.numel() for x in tensors_in(arguments))
    size += call(problem.work, problem.by_name(arguments))
    return size > _LARGE.get(solution.language, 1 << 20)


def reference_fits(problem: Problem, arguments: Arguments) -> bool:
    """Tell whether a CPU can compute the whole reference in a few seconds and gigabytes."""
    floats = [x.nbytes for x in tensors_in(arguments) if x.is_floating_point()]
    work = call(problem.work, problem.by_name(arguments))
    return work <= _MOST_WORK and max(floats, default=0) <= _MOST_BYTES_IN_A_FLOAT_TENSOR


def can_start(arguments: Arguments, has_reference: bool, solution: Solution) -> bool:
    can_stop = solution.language in _LARGE
    return (has_reference or can_stop) and sum(
        x.nbytes for x in tensors_in(arguments)
    ) <= _MOST_BYTES


class _Spent(BaseException):
    """This ends a call. Neither Triton nor a solution's `except Exception` catches it."""


class Programs:
    """Holds the Triton programs that a simulated GPU runs to a budget."""

    def __init__(self, gpu: SimulatedGpu) -> None:
        from triton.runtime.interpreter import TensorHandle

        self.extent: Extent = "whole"
        self._left, self._launches = math.inf, 0
        self._may_sample: Callable[[], bool] = lambda: False
        self._outputs: Sequence[torch.Tensor] = []
        self._sampled: Sequence[torch.Tensor] = []  # the outputs, as sampled programs left them
        make = TensorHandle.__init__

        def counted(handle: Any, data: Any, *rest: Any, **keywords: Any) -> None:
            self._left -= 1 + getattr(data, "size", 1) / _ELEMENTS_IN_AN_OPERATION
            if self._left < -_TRITON_WORK:
                self._left = math.inf
                raise _Spent
            make(handle, data, *rest, **keywords)

        TensorHandle.__init__, gpu.programs = counted, self._affordable

    def _affordable(self, grid: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """Let the first program stand for the others, and give only a few if all cost too much."""
        self._launches += 1
        if self.extent != "whole":
            raise _Spent
        may_sample = self._launches == 1 and self._left < math.inf and self._may_sample()
        before, programs, count = self._left, every_program(grid), math.prod(grid)
        yield from itertools.islice(programs, 1)
        if before == math.inf or (before - self._left) * (count - 1) <= max(self._left, 0):
            yield from programs
            return
        if not may_sample:
            raise _Spent
        self.extent = "sampled"
        drawn = random.Random(0).sample(range(1, count), min(count - 1, _SAMPLED_PROGRAMS))
        for at in sorted({count - 1, *drawn}, reverse=True):
            if self._left > 0:
                yield at % grid[0], at // grid[0] % grid[1], at // (grid[0] * grid[1])
        self._sampled = [x.clone() for x in self._outputs]

    @contextlib.contextmanager
    def limited(
        self, has_budget: bool, may_sample: Callable[[], bool], outputs: Sequence[torch.Tensor]
    ) -> Iterator[None]:
        """Count one call's work, and set `extent`. `may_sample` is asked at its first launch."""
        self._left = _TRITON_WORK if has_budget else math.inf
        self._launches, self._may_sample, self._outputs = 0, may_sample, outputs
        self.extent = "whole"
        try:
            yield
        except (_Spent, Exception) as error:
            # After sampled programs, an exception may come of the results that they left out.
            if not isinstance(error, _Spent) and self.extent == "whole":
                raise
            self.extent = "stopped"
        if self._sampled and not all(map(same_bits, outputs, self._sampled)):
            self.extent = "stopped"
        self._sampled = []
