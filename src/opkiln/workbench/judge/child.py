"""This is the judge's child process. It gets inputs and returns outputs, but never a reference."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from opkiln.core.errors import CompileError
from opkiln.core.signature import Arguments
from opkiln.sim.cuda.build import DEVICE
from opkiln.sim.device import Allocation
from opkiln.sim.report import Finding
from opkiln.workbench.judge import budget, problems
from opkiln.workbench.judge.blame import as_compile_error, crash_of, error_in
from opkiln.workbench.judge.budget import Extent
from opkiln.workbench.judge.clock import Clock, Reading
from opkiln.workbench.judge.conduct import Conduct, print_the_stack_when_stopped, watch_triton
from opkiln.workbench.judge.memory import MARGIN, Memory, is_blank
from opkiln.workbench.judge.problem import Problem, ProblemCase
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.user_code.gpu import simulate_gpu
from opkiln.workbench.user_code.loading import python
from opkiln.workbench.user_code.loading.library import Library, dialect_of
from opkiln.workbench.user_code.scripts import import_file
from opkiln.workbench.verify.accuracy import as_bits, same_bits
from opkiln.workbench.verify.guards import POISON


@dataclass(frozen=True)
class CallOptions:
    """How `solve` is called."""

    zeroed: bool = False  # The outputs start as zeros, and not as poison.
    # A Python solution gets shaped tensors where the site's are flat, or else flat outputs.
    other_shapes: bool = False
    check: bool = True
    count: bool = False
    has_budget: bool = False  # A simulator may run only a part of the call.
    site_tolerance: bool = False

    def fill(self, problem: Problem) -> int | None:
        """Return the byte that the outputs start with, or None if they start with values."""
        return None if problem.in_place else 0 if self.zeroed else POISON


@dataclass
class Answer:
    """What one call of `solve` did."""

    results: list[numpy.ndarray[Any, Any]] | None  # None if solve raised
    findings: list[Finding] = field(default_factory=list)
    launch_error: str | None = None
    launches: int = 0  # Only Triton kernels are counted.
    reading: Reading | None = None
    extent: Extent = "whole"


class _Session:
    """A loaded solution, with its buffers and its clock."""

    def __init__(self, name: str, solution: Solution) -> None:
        self.problem, self.solution = problems.named(name), solution
        self.path = solution.program.path
        self.gpu = simulate_gpu(solution.program.arch) if solution.on_simulated_gpu else None
        self.device = torch.device("cuda" if solution.on_gpu or self.gpu else "cpu")
        # The clock is made before the user's code can replace a timer.
        self.clock = Clock(torch.device("cuda" if solution.on_gpu else "cpu"))
        self.launched = self.gpu.launches if self.gpu else Counter[str]()
        self.conduct = Conduct(self.clock)
        simulator = dialect_of(solution.program).simulator if solution.solve else None
        if simulator and solution.is_simulated:
            with off_the_clock():  # Where the cache cannot be written, this builds the simulator.
                simulator.reserve(1)
        with off_the_clock():
            has_kernels = solution.language == "triton"
            self.programs = budget.Programs(self.gpu) if self.gpu and has_kernels else None
        self.memory = Memory(
            self.device, simulator if solution.is_simulated else None, 0 if self.gpu else MARGIN
        )
        if solution.solve:
            self.library = Library(solution.program, solution.image, solution.is_simulated)
            self.solve: Callable[..., Any] = self.library.entry(solution.solve)
        else:
            self._import()

    def _import(self) -> None:
        print_the_stack_when_stopped()
        if self.device.type == "cpu":
            self._cuda_on_cpu = python.cuda_on_cpu()
            self._cuda_on_cpu.__enter__()
        elif self.solution.on_gpu and self.solution.language == "triton":
            watch_triton(self.launched)
        try:
            module = import_file(self.path)
        except Exception as error:
            raise as_compile_error(crash_of(self.path, error, bool(self.gpu))) from None
        names = list(self.problem.python_parameters)
        needs = f"{self.problem.name} needs\n  def solve({', '.join(names)})"
        if not callable(solve := getattr(module, "solve", None)):
            raise CompileError(f"{self.path}: error: there is no solve; {needs}")
        signature = inspect.signature(solve)
        try:
            signature.bind(*names)
        except TypeError:
            given = f"solve({', '.join(signature.parameters)})"
            raise CompileError(
                f"{self.path}: error: {given} has the wrong parameters; {needs}"
            ) from None
        annotations = [each.annotation for each in signature.parameters.values()]
        self.solve, self.takes_address = solve, [each in (int, "int") for each in annotations]

    def _simulated_findings(self) -> list[Finding]:
        """Return what the simulated GPU has found since this was last called."""
        if not self.gpu:
            return []
        found, self.gpu.findings = self.gpu.findings, []
        message = "this tl.dot rounds float32 to TF32"
        hint = 'pass input_precision="ieee" or "tf32x3"'
        lines = sorted(self.gpu.tf32_lines)
        return found + [Finding("reduced-precision", "warning", *at, message, hint) for at in lines]

    def _values(self, placed: Sequence[Any], options: CallOptions) -> list[Any]:
        """Return the arguments as `solve` takes them.

        Tensors are fresh views, so a solution that resizes or rebinds one cannot mislead the
        checks.
        """
        if self.solution.solve:
            return [x.data_ptr() if isinstance(x, Tensor) else x for x in placed]
        values = [x.detach() if isinstance(x, Tensor) else x for x in placed]
        if self.problem.flat != options.other_shapes:
            for at in range(len(values)) if self.problem.flat else self.problem.written:
                values[at] = values[at].view(-1) if isinstance(values[at], Tensor) else values[at]
        if self.problem.languages == ("pytorch",):
            x, weight, bias, output = values
            model = torch.nn.Linear(weight.shape[1], len(weight), bias is not None, device="meta")
            model.weight = torch.nn.Parameter(weight, requires_grad=False)
            if bias is not None:
                model.bias = torch.nn.Parameter(bias, requires_grad=False)
            return [x, model, output]
        as_address = self.takes_address + [False] * len(values)
        pairs = zip(values, as_address, strict=False)
        return [
            x.data_ptr() if is_address and isinstance(x, Tensor) else x for x, is_address in pairs
        ]

    def _call(
        self,
        values: list[Any],
        buffers: list[Allocation],
        options: CallOptions,
        placed: Sequence[Any],
        made: Arguments,
    ) -> None:
        may_sample, written = self.solution.blocks_are_independent, self.problem.written

        def is_untouched(at: int) -> bool:
            now = placed[at].cpu()
            blank = is_blank(now, made[at].cpu(), options.fill(self.problem))
            return bool((blank | (as_bits(now) == 0)).all())

        if self.solution.solve and self.solution.is_simulated:
            if self.solution.language == "cuda":
                DEVICE.set_budget(budget.CUDA_WORK * options.has_budget, may_sample)
            self.library.simulate(self.solve, values, buffers, options.check, options.count)
        elif self.programs:
            with self.programs.limited(
                options.has_budget,
                lambda: may_sample and all(map(is_untouched, written)),
                [placed[at] for at in written],
            ):
                self.solve(*values)
        else:
            self.solve(*values)

    def run(self, arguments: Arguments, options: CallOptions, timed: bool) -> Answer:
        problem = self.problem
        fill = options.fill(problem)
        placed, buffers = self.memory.place(arguments, problem.names, problem.written, fill)
        values = self._values(placed, options)
        self.conduct.begin()
        self.launched.clear()
        try:
            reading = self.clock.around(
                lambda: self._call(values, buffers, options, placed, arguments), timed
            )
            # The result is copied at once, before a stray thread can finish the work.
            results = [placed[at].to("cpu", copy=True).numpy() for at in problem.written]
        except Exception as error:
            found = self._simulated_findings()
            if not any(each.severity == "error" for each in found):
                found.append(crash_of(self.path, error, bool(self.gpu)))
            return Answer(None, found)
        answer = Answer(results, self._simulated_findings(), None, self.launched.total(), reading)
        answer.extent = self.programs.extent if self.programs else "whole"
        if self.solution.solve and (complaint := self.library.last_error()):
            answer.launch_error = complaint.decode(errors="replace")

        def tell(kind: str, message: str, hint: str = "") -> None:
            answer.findings.append(error_in(self.path, kind, message, hint))

        for at, (name, now) in enumerate(problem.by_name(tuple(placed)).items()):
            if not isinstance(now, Tensor):
                continue
            if not self.memory.has_clean_margins(at):
                tell("out-of-bounds", f"memory beside {name} was written", "check each index")
            if at not in problem.written and not same_bits(now, arguments[at].to(self.device)):
                tell("changed-input", f"the input {name} was changed", "write only the result")
        for fault in self.conduct.faults():
            tell(*fault)
        return answer


_sessions: list[_Session] = []


def start(name: str, solution: Solution) -> None:
    """Load the solution into this process. This raises CompileError if it cannot be called."""
    _sessions.append(_Session(name, solution))


def run(arrays: Sequence[Any], options: CallOptions) -> Answer:
    arguments = tuple(torch.from_numpy(x) if isinstance(x, numpy.ndarray) else x for x in arrays)
    return _sessions[0].run(arguments, options, timed=False)


def run_large(case: ProblemCase, options: CallOptions, timed: bool) -> Answer:
    """Make a call whose large inputs are not sent here, but made from the parent's seed."""
    session = _sessions[0]
    return session.run(session.problem.arguments(case, session.device), options, timed)
