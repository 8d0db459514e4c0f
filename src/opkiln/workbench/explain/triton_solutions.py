"""Count the launches of a problem's Triton solution. The command runs this in a child process."""

import inspect
from pathlib import Path
from typing import Any

import torch

from opkiln.sim.cuda.effort import Series
from opkiln.workbench.judge import problems
from opkiln.workbench.judge.problem import ProblemCase
from opkiln.workbench.user_code.gpu import simulate_gpu
from opkiln.workbench.user_code.scripts import import_file


def launches_of(name: str, path: Path, case: ProblemCase, arch: int | None) -> tuple[Series, ...]:
    gpu, problem = simulate_gpu(arch, check=False), problems.named(name)
    solve = import_file(path).solve
    parameters = inspect.signature(solve).parameters.values()
    launched: list[Series] = []
    # The first call may try many configurations, so only the second is counted.
    for listener in (None, launched.append):
        gpu.on_series = listener
        placed = [x.cuda() if isinstance(x, torch.Tensor) else x for x in problem.arguments(case)]
        solve(*(_as_taken(x, p, problem.flat) for x, p in zip(placed, parameters, strict=False)))
    return tuple(launched)


def _as_taken(value: Any, parameter: inspect.Parameter, is_flat: bool) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if parameter.annotation in (int, "int"):
        return value.data_ptr()
    return value.view(-1) if is_flat else value
