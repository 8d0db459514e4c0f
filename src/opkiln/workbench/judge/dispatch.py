"""Take a problem in any form: one of ours by name, or a file or folder with its own reference."""

import os
from pathlib import Path
from typing import Any

from opkiln.core.errors import OpkilnError
from opkiln.sim.staging import Program
from opkiln.workbench.judge import problems, verdict
from opkiln.workbench.judge.formats import verdict as with_reference
from opkiln.workbench.judge.formats.format import Format
from opkiln.workbench.judge.formats.gpu_mode import TASK_FILE, GpuMode
from opkiln.workbench.judge.formats.kernelbench import KernelBench
from opkiln.workbench.judge.judgement import Judgement
from opkiln.workbench.judge.problem import Problem


def problem_named(name: str, path: Path | None = None) -> Problem | Format:
    """Find a problem. `path` is where `name` leads, if it is not relative to the current folder."""
    path = path or Path(name)
    if path.suffix.lower() == ".py":
        return KernelBench.at(path)
    if path.name == TASK_FILE:
        return GpuMode.at(path.parent)
    if name and os.path.isfile(path / TASK_FILE):  # noqa: PTH113 (Path.is_file can raise)
        return GpuMode.at(path)
    if name and not problems.find(name) and os.path.isdir(path):  # noqa: PTH112
        raise OpkilnError(f"{path} is no problem in GPU MODE's format: it has no {TASK_FILE}")
    return problems.named(name)


def judge(problem: Problem | Format, program: Program, **settings: Any) -> Judgement:
    if isinstance(problem, Problem):
        return verdict.judge(problem, program, **settings)
    return with_reference.judge(problem, program, **settings)
