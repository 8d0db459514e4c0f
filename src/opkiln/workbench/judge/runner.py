"""Drive one solution's child process: run a case in it, and gather what went wrong."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from opkiln.core.signature import Arguments
from opkiln.sim.cuda.journal import Event, read_journal
from opkiln.sim.report import EmptyLaunch, Finding, Report, read_report
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.judge import budget, child
from opkiln.workbench.judge.budget import Extent
from opkiln.workbench.judge.child import Answer, CallOptions
from opkiln.workbench.judge.comparison import Comparison, compare, compare_in_part
from opkiln.workbench.judge.problem import Problem, ProblemCase
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.process import supervisor
from opkiln.workbench.process.supervisor import Stopped
from opkiln.workbench.process.worker import Worker

# A large case, whose work is budgeted, has at least this long to itself where there is no GPU.
_SECONDS_FOR_A_LARGE_CASE = 120


class LeftOut(Exception):
    """A case was not run to its end, and says nothing of the solution. The message says why."""


@dataclass(frozen=True)
class CaseResult:
    arguments: Arguments
    answer: Answer
    report: Report
    findings: list[Finding]
    got: list[Tensor] | None
    comparison: Comparison

    @property
    def wrong(self) -> str | None:
        return self.comparison.wrong

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors and not self.wrong


class SolutionRunner:
    """Runs cases on one solution. Its methods raise `Stopped` if the child dies or time is up."""

    def __init__(self, problem: Problem, solution: Solution, seconds: float, folder: Path) -> None:
        self.problem, self.solution, self.seconds = problem, solution, seconds
        self.spent = 0.0  # The user's code has run for this many seconds.
        self.label = ""  # This describes the case that was last begun.
        self._has_crashed = False
        self._report, self._journal = folder / "report", folder / "journal"
        self.worker = self._new_worker()

    def _new_worker(self) -> Worker:
        return Worker(
            {
                "OPKILN_SIM_SETTINGS": f"1 0 0 {supervisor.most_memory()}",
                "OPKILN_SIM_REPORT": str(self._report),
                "OPKILN_SIM_JOURNAL": str(self._journal),
            }
        )

    def start(self) -> None:
        self._ask(child.start, self.problem.name, self.solution)
        self.spent = 0.0

    def restart(self) -> None:
        """Load the solution again, if its process has ended or its last call crashed.

        After an illegal address or a failed assertion, a GPU refuses all that a process asks.
        """
        if self._has_crashed:
            self.worker.close()
            self._has_crashed = False
        if not self.worker.is_alive:
            self.worker = self._new_worker()
            self.start()

    def _ask(self, *call: object, is_large: bool = False) -> Answer:
        limit = max(self.seconds, _SECONDS_FOR_A_LARGE_CASE) if is_large else self.seconds
        begin, left = self.worker.now(), limit if is_large else max(limit - self.spent, 0.01)
        try:
            return self.worker.ask(left, *call)  # type: ignore[arg-type]
        except Stopped as stopped:
            if self._extent() != "whole":
                raise LeftOut("it is too much work to simulate") from None
            raise Stopped(stopped.ending, limit) from None
        finally:
            self.spent += 0 if is_large else self.worker.now() - begin

    def run(self, case: ProblemCase, options: CallOptions, timed: bool = False) -> CaseResult:
        """Run a case. With no GPU, this raises `LeftOut` if it is too large to start or end."""
        problem, solution = self.problem, self.solution
        is_usual = timed or case == problem.cases()[-1]
        device = "cuda" if is_usual and solution.on_gpu else "cpu"
        arguments = problem.arguments(case, device)
        self.label = problem.label(case, arguments)
        is_large = not (solution.on_gpu or timed) and budget.is_large(problem, arguments, solution)
        has_reference = not is_large or budget.reference_fits(problem, arguments)
        if is_large and not options.count:
            options = replace(options, has_budget=True)
            if solution.language in ("pytorch", "bang"):  # Their work is not counted.
                options = replace(options, check=options.check and not is_usual)
            if not budget.can_start(arguments, has_reference, solution):
                raise LeftOut("it is too large to run without a GPU")
        if self._has_crashed:
            self.restart()
        self._journal.unlink(missing_ok=True)
        if is_usual:
            answer = self._ask(child.run_large, case, options, timed, is_large=is_large)
        else:
            arrays = [x.numpy() if isinstance(x, Tensor) else x for x in arguments]
            answer = self._ask(child.run, arrays, options, is_large=is_large)
        self._has_crashed = any(each.kind == "crash" for each in answer.findings)
        extent = answer.extent if solution.is_python else self._extent()
        report, comparison = self.take_report(), Comparison()
        got = [torch.from_numpy(x).to(device) for x in answer.results or ()]
        if got and extent == "whole" and has_reference:
            comparison = compare(problem, case, arguments, got, options.site_tolerance)
        elif got:
            comparison = compare_in_part(problem, case, arguments, got, options, extent)
        findings = [*map(_softened, report.findings), *answer.findings]
        if answer.launch_error and not report.findings:
            file, severity = str(solution.program.path), "error" if comparison.wrong else "warning"
            message = f"a call failed with: {answer.launch_error}"
            findings.append(Finding("bad-launch", severity, file, 0, message, "--sim says why"))
        return CaseResult(arguments, answer, report, findings, got or None, comparison)

    def _report_text(self) -> str:
        return self._report.read_text("utf-8", "replace") if self._report.exists() else ""

    def _extent(self) -> Extent:
        """Return how much of the last call the CUDA simulator ran."""
        outcomes = re.findall(r'"record": "budget".*"outcome": "(\w+)"', self._report_text())
        return outcomes[-1] if outcomes else "whole"

    def take_report(self) -> Report:
        text = self._report_text()
        self._report.unlink(missing_ok=True)
        return read_report(text, self.solution.image)

    def events(self) -> list[Event]:
        """Return what host code asked of the simulated device during the last case."""
        text = self._journal.read_text("utf-8", "replace") if self._journal.exists() else ""
        return read_journal(text, self.solution.image)

    def findings_at_stop(self, stopped: Stopped) -> list[Finding]:
        """Return findings that say why the child stopped and, if it is known, on which line."""
        findings = list(self.take_report().findings)
        if any(finding.kind in ("crash", "timeout") for finding in findings):
            return findings
        return [*findings, finding_at_stop(self.solution.program.path, stopped)]


def finding_at_stop(file: Path, stopped: Stopped) -> Finding:
    """Say why a child stopped and, for a Python file, on which of its lines."""
    path, limit = str(file.absolute()), stopped.ending.limit
    # faulthandler escapes the non-ASCII characters of a path, so paths are compared escaped.
    frames = re.findall(r'File "(.*)", line (\d+) in', stopped.ending.stderr)
    lines = [int(line) for name, line in frames if ascii(path)[1:-1] in (name, ascii(name)[1:-1])]
    kind = {None: "crash", "time": "timeout"}.get(limit, f"too-much-{limit}")
    return Finding(kind, "error", path, next(iter(lines), 0), str(stopped), "")


@contextlib.contextmanager
def runner_for(problem: Problem, solution: Solution, seconds: float) -> Iterator[SolutionRunner]:
    with scratch_folder() as folder:
        runner = SolutionRunner(problem, solution, seconds, folder)
        try:
            yield runner
        finally:
            runner.worker.close()


def _softened(finding: Finding) -> Finding:
    """Make an empty launch a warning. A GPU refuses it too, but there was no work to lose."""
    if isinstance(finding, EmptyLaunch):
        return replace(finding, severity="warning")
    return finding
