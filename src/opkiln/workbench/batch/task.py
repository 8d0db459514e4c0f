"""A task is one solution with all of its sources, so that it can be judged on any machine."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from opkiln.core.errors import OpkilnError
from opkiln.sim.staging import Program, headers_of, read_source
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.batch.results import NOT_JUDGED
from opkiln.workbench.judge import dispatch
from opkiln.workbench.judge.formats.format import Format
from opkiln.workbench.judge.formats.gpu_mode import TASK_FILE
from opkiln.workbench.judge.problem import Problem

_IMPORT = re.compile(r"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)


@dataclass(frozen=True)
class Task:
    problem: str  # a name, or the absolute path of a problem with its own reference
    program: Program
    sources: Mapping[Path, str]
    settings: Mapping[str, Any]  # the keywords of `dispatch.judge`

    @staticmethod
    def of(problem: Problem | Format, program: Program, settings: Mapping[str, Any]) -> "Task":
        """Read the sources of a solution and of its problem. This raises for an unreadable file."""
        sources, pending = {}, [program.path]
        if isinstance(problem, Problem):
            name = problem.name
        else:
            name, pending = os.path.normpath(problem.path.absolute()), pending + problem.files()
        for path in pending:
            if (path := Path(os.path.normpath(path.absolute()))) in sources:
                continue
            sources[path] = text = read_source(path)
            if path.suffix.lower() == ".py":
                beside = (path.with_name(f"{module[:200]}.py") for module in _IMPORT.findall(text))
                pending += filter(Path.is_file, beside)
            elif path.name != TASK_FILE:
                pending += headers_of(program, path, text)
        return Task(name, program, sources, settings)


def judged(task: Task) -> dict[str, Any]:
    """Judge a task whose files are on this machine, and return its record."""
    torch.set_num_threads(1)  # The other cores are judging solutions of their own.
    try:
        return asdict(
            dispatch.judge(dispatch.problem_named(task.problem), task.program, **task.settings)
        )
    except OpkilnError as error:
        return not_judged(error)
    finally:
        torch.cuda.empty_cache()  # A reference takes gigabytes, and other jobs may share the GPU.


def not_judged(error: BaseException) -> dict[str, Any]:
    return {"verdict": NOT_JUDGED, "message": str(error)}


def judged_elsewhere(task: Task) -> dict[str, Any]:
    """Judge a task in a temporary copy of its sources. The record names the original paths."""
    with scratch_folder() as root:

        def moved(path: Path) -> Path:
            return root.joinpath(*Path(os.path.normpath(path)).parts[1:])

        for path, text in task.sources.items():
            moved(path).parent.mkdir(parents=True, exist_ok=True)
            moved(path).write_text(text, "utf-8")
        folders = list(map(moved, task.program.include_dirs))
        program = replace(task.program, path=moved(task.program.path), include_dirs=folders)
        problem = str(moved(path)) if (path := Path(task.problem)).is_absolute() else task.problem
        result = json.dumps(judged(replace(task, problem=problem, program=program)))
        return json.loads(result.replace(json.dumps(str(root))[1:-1], ""))
