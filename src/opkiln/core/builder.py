"""Build a variant's `Work` step by step, without counting slots or bytes by hand."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol, Self

import torch

from opkiln.core.call import Call
from opkiln.core.plan import Buffer, Fill, Source, Step, Work, instance
from opkiln.core.tensors import TensorInfo, dense


class PlanBuilder:
    """Collects the steps and the scratch of one call. Triton and BANG C each extend it."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.slots: list[TensorInfo] = list(call.tensors)
        self._steps: list[Step] = []

    @classmethod
    def planner(cls, build: Callable[[Self], None]) -> Callable[[Call], Work]:
        """Turn a function that fills a builder into the `plan` of a Variant."""

        def plan(call: Call) -> Work:
            builder = cls(call)
            build(builder)
            return builder.work

        return plan

    def reserve(self, count: int, dtype: torch.dtype = torch.uint8) -> Buffer:
        """Reserve scratch memory for `count` elements. It lasts for the call, and starts unset."""
        self.slots.append(dense((count,), dtype))
        return Buffer(len(self.slots) - 1)

    def choice(self, name: str, rule: int) -> int:
        """Return the tuner's value for a parameter, or else the one that the rule gives."""
        return self.call.tuned.get(name, rule)

    def add(self, *steps: Step) -> None:
        self._steps += steps

    def zero(self, slot: int) -> None:
        """Add a step that clears a dense output or scratch."""
        self.add(Fill(slot, self.slots[slot].nbytes))

    @property
    def work(self) -> Work:
        scratch = self.slots[len(self.call.tensors) :]
        return Work(tuple(self._steps), tuple(info.nbytes for info in scratch))


class Sources(Protocol):
    def __call__(self, file: str, kernel: str, *parameters: object) -> Source:
        """Name a kernel in a file, with its template arguments if it has any."""


def sources_beside(module_file: str) -> Sources:
    """Return a function that names the kernels in a module's own folder."""
    folder = Path(module_file).parent

    def source(file: str, kernel: str, *parameters: object) -> Source:
        return Source((folder / file,), instance(kernel, *parameters) if parameters else kernel)

    return source
