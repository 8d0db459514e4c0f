"""GPU MODE's format: a folder with `task.yml`, whose solutions define `custom_kernel(data)`."""

import functools
import importlib
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from opkiln.core.errors import CompileError, OpkilnError
from opkiln.sim.staging import read_source
from opkiln.workbench.judge.formats.format import (
    Function,
    Plan,
    Sizes,
    Trial,
    drawn_inputs,
    halvings,
    work_of,
)
from opkiln.workbench.user_code.scripts import import_file

TASK_FILE = "task.yml"
_LEAST_SIZE = 16
_ROOM_FOR_TESTS = 4  # A test is run whole or not at all, so it gets this many times the budget.


class _Finder:
    """Imports a task's files by the names that they have in the site's one flat folder."""

    def __init__(self, modules: dict[str, Path]) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: Any) -> Any:
        return ModuleSpec(name, self) if name in self._modules else None  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> Any:
        return import_file(self._modules[spec.name])

    def exec_module(self, _: Any) -> None:
        """`create_module` has run it."""


@dataclass(frozen=True, eq=False)
class GpuMode:
    path: Path
    modules: dict[str, Path]
    tests: Sequence[Sizes]
    benchmarks: Sequence[Sizes]
    may_change_inputs = True  # The output's buffer is often among them.

    @staticmethod
    def at(folder: Path) -> "GpuMode":
        """Read the task without running any of it."""
        import yaml  # Only this format needs it.

        file = folder / TASK_FILE
        try:
            task = yaml.safe_load(read_source(file))
            if (language := task.get("lang", "py").strip().lower()) != "py":
                raise OpkilnError(f"{file}: its lang is {language!r}, and only py can be judged")
            if task.get("multi_gpu"):
                raise OpkilnError(f"{file}: a task for several GPUs cannot be judged")
            modules = {
                each["name"].removesuffix(".py"): folder / each["source"]
                for each in task["files"]
                if each["name"].endswith(".py") and each["source"] != "@SUBMISSION@"
            }
            tests, benchmarks = (
                list(map(dict, task.get(k) or [])) for k in ("tests", "benchmarks")
            )
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise OpkilnError(
                f"{file} needs a list `files` of names and sources, and a list `tests`: {error}"
            ) from None
        if "reference" not in modules or not tests:
            raise OpkilnError(f"{file} needs a reference.py among its files, and some tests")
        return GpuMode(folder, modules, tests, benchmarks)

    def files(self) -> list[Path]:
        return [self.path / TASK_FILE, *self.modules.values()]

    def published(self) -> tuple[Sequence[Sizes], Sequence[Sizes]]:
        return self.tests, self.benchmarks

    def plan(self, most_work: int) -> Plan:
        most_work *= _ROOM_FOR_TESTS
        fitting = [each for each in self.tests if work_of(self, each, most_work) < math.inf]
        others = [each for each in self.tests if each not in fitting]
        left_out = [f"{self.label(each)}: it is too much work to simulate" for each in others]
        left_out += ["its benchmarks: they need a GPU"] * bool(self.benchmarks)
        if fitting:
            return Plan(fitting, left_out)
        first = self.tests[0]
        names = [name for name, value in first.items() if type(value) is int and name != "seed"]
        for sizes in halvings(first, names, _LEAST_SIZE):
            if work_of(self, sizes, most_work) < math.inf:
                return Plan(
                    [sizes], [*left_out, f"the first was shrunk to {self.label(sizes)}"], True
                )
        raise OpkilnError(f"every test of {self.path} is too much work to simulate")

    def label(self, sizes: Sizes) -> str:
        return ", ".join(f"{name}={value}" for name, value in sizes.items() if name != "seed")

    @functools.cached_property
    def _reference(self) -> Any:
        sys.meta_path.insert(0, _Finder(self.modules))
        return importlib.import_module("reference")

    def inputs(self, trial: Trial) -> Sequence[Any]:
        seed = {"seed": trial.sizes["seed"] + trial.seed} if "seed" in trial.sizes else {}
        return [self._reference.generate_input(**{**trial.sizes, **seed})]

    def reference(self, trial: Trial) -> Function:
        return self._reference.ref_kernel

    @functools.cached_property
    def _submissions(self) -> dict[Path, Any]:
        return {}

    def solution(self, path: Path, trial: Trial) -> Function:
        if self._reference and path not in self._submissions:
            self._submissions[path] = import_file(path)
        if not callable(kernel := getattr(self._submissions[path], "custom_kernel", None)):
            raise CompileError(f"{path}: error: there is no function custom_kernel(data)")
        return kernel

    def site_complaint(self, trial: Trial, got: Any, wanted: Any) -> str | None:
        answer = self._reference.check_implementation(*drawn_inputs(self, trial), got)
        # Older tasks return only a message, which is empty for a right result.
        passed, message = answer if isinstance(answer, tuple) else (not answer, answer)
        return None if passed else str(message)[:400]
