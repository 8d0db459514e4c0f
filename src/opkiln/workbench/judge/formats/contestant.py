"""This is the child process that runs a solution which returns its result. It sees no answer."""

import contextlib
import functools
import re
import tempfile
import types
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opkiln.core.late_import import once_imported
from opkiln.core.torch_private import tree_leaves, tree_map_only
from opkiln.sim.report import Finding
from opkiln.workbench.judge.blame import as_compile_error, crash_of, error_in
from opkiln.workbench.judge.clock import Clock, Reading
from opkiln.workbench.judge.conduct import Conduct, print_the_stack_when_stopped, watch_triton
from opkiln.workbench.judge.formats.format import Calls, Format, Trial, drawn_inputs
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.support.tensors import tensors_in
from opkiln.workbench.user_code.gpu import simulate_gpu
from opkiln.workbench.verify.accuracy import same_bits

# These only make, move or fill a tensor.
_NO_ARITHMETIC = re.compile(
    r"(new_)?(empty|zeros|ones|full)(_like)?|tensor|to|cuda|float|contiguous|clone|reshape|flatten"
    r"|zero_|fill_"
)


@dataclass
class Attempt:
    """What one call of the solution did."""

    findings: list[Finding] = field(default_factory=list)
    kernels: Counter[str] = field(default_factory=Counter)  # the launches of its own
    operators: Counter[str] = field(default_factory=Counter)  # its calls of PyTorch's
    reading: Reading | None = None


class _Session:
    def __init__(self, problem: Format, path: Path, on_gpu: bool, arch: int | None) -> None:
        self.problem, self.path = problem, path
        self._kept: dict[str, Any] = {}
        print_the_stack_when_stopped()
        self.gpu = None if on_gpu else simulate_gpu(arch)
        self.launches = self.gpu.launches if self.gpu else Counter()
        if on_gpu:
            once_imported("triton", lambda: watch_triton(self.launches))
            once_imported("torch.utils.cpp_extension", self._count_extensions)
        self.clock = Clock(torch.device("cuda" if on_gpu else "cpu"))
        self.conduct = Conduct(self.clock)

    def _count_extensions(self) -> None:
        """On a GPU, a call of an extension's function stands for the kernels that it launches."""
        from torch.utils import cpp_extension

        def counted(name: str, function: Any) -> Any:
            def call(*arguments: Any, **keywords: Any) -> Any:
                self.launches[name] += 1
                return function(*arguments, **keywords)

            return call

        def counting(load: Any, *arguments: Any, **keywords: Any) -> Any:
            # PyTorch's own folder is shared by every solution that uses the same name.
            with off_the_clock(), tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
                module = load(*arguments, **{**keywords, "build_directory": folder})
            for name, value in list(getattr(module, "__dict__", {}).items()):
                if isinstance(value, types.BuiltinFunctionType):
                    setattr(module, name, counted(name, value))
            return module

        for name in ("load", "load_inline"):
            setattr(cpp_extension, name, functools.partial(counting, getattr(cpp_extension, name)))

    def run(self, trial: Trial, file: Path, keeps_inputs: bool) -> Attempt:
        attempt, solution = Attempt(), None
        if self.gpu:
            self.gpu.findings.clear()
        else:  # In this mode PyTorch fills the memory of `torch.empty` with NaN.
            torch.use_deterministic_algorithms(not trial.is_timed, warn_only=True)
        try:
            with torch.no_grad():
                solution = self._solution(trial)
                self._call(solution, trial, attempt, file, keeps_inputs)
        except Exception as error:
            if not (self.gpu and any(each.severity == "error" for each in self.gpu.findings)):
                crash = crash_of(self.path, error, bool(self.gpu))
                if solution is None:
                    raise as_compile_error(crash) from None
                attempt.findings.append(crash)
        attempt.findings += self.gpu.findings if self.gpu else []
        return attempt

    def _solution(self, trial: Trial) -> Any:
        """Keep a model for as long as its weights stay, so that its first call is a warm-up."""
        if (key := f"{trial.sizes} {trial.weights_seed}") not in self._kept:
            self._kept = {key: self.problem.solution(self.path, trial)}
        return self._kept[key]

    def _call(
        self, solution: Any, trial: Trial, attempt: Attempt, file: Path, keeps_inputs: bool
    ) -> None:
        def note(function: Any, arguments: Sequence[Any], results: list[Tensor]) -> None:
            name = getattr(function, "__name__", "").partition(".")[0]
            is_view = not name.endswith("_") and any(
                x.untyped_storage() is results[0].untyped_storage() for x in tensors_in(arguments)
            )
            if str(function).partition(".")[0] in set(torch.ops) - {"aten"} and not self.gpu:
                attempt.kernels[name] += 1
            elif not _NO_ARITHMETIC.fullmatch(name) and not is_view:
                attempt.operators[name.strip("_")] += 1

        inputs, results = drawn_inputs(self.problem, trial), []
        before = [x.clone() for x in tensors_in(inputs)] if keeps_inputs else []
        self.launches.clear()
        self.conduct.begin()
        with contextlib.nullcontext() if trial.is_timed else Calls(note):
            attempt.reading = self.clock.around(
                lambda: results.append(solution(*inputs)), trial.is_timed
            )
        attempt.kernels += self.launches
        faults = self.conduct.faults()
        for x in tree_leaves(results):
            is_plain = type(x) in (Tensor, torch.nn.Parameter) and not vars(x) and x.is_cuda
            if not is_plain and not isinstance(x, (int, float, types.NoneType)):
                what = f"a {type(x).__name__}" + (f" on {x.device}" if torch.is_tensor(x) else "")
                faults.append(("lazy-result", f"it returns {what}, not a plain CUDA tensor", ""))
        if not any(kind == "lazy-result" for kind, _, _ in faults):
            torch.save(tree_map_only(Tensor, lambda x: x.detach().cpu(), results[0]), file)
        if not all(map(same_bits, before, tensors_in(inputs))):
            faults.append(("changed-input", "an input was changed", "write to a new tensor"))
        attempt.findings += (error_in(self.path, *fault) for fault in faults)


_sessions: list[_Session] = []


def start(problem: Format, path: Path, on_gpu: bool, arch: int | None) -> None:
    _sessions.append(_Session(problem, path, on_gpu, arch))


def run(trial: Trial, file: Path, keeps_inputs: bool) -> Attempt:
    """Call the solution, and save its result in `file`."""
    return _sessions[0].run(trial, file, keeps_inputs)
