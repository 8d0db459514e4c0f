"""Drive one solution's child process: run a case in it, and gather what went wrong."""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from opkiln.core.signature import Arguments
from opkiln.sim.cuda.journal import Event, read_journal
from opkiln.sim.report import EmptyLaunch, Finding, Report, read_report
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.judge import child
from opkiln.workbench.judge.child import Answer, CallOptions
from opkiln.workbench.judge.problem import Problem, ProblemCase
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.process import supervisor
from opkiln.workbench.process.supervisor import Stopped
from opkiln.workbench.process.worker import Worker
from opkiln.workbench.verify.accuracy import Expected, mismatch


@dataclass(frozen=True)
class CaseResult:
    arguments: Arguments
    expected: Expected
    answer: Answer
    report: Report
    findings: list[Finding]
    got: Tensor | None
    wrong: str | None  # the first wrong element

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
        self._report, self._journal = folder / "report", folder / "journal"
        self.worker = Worker(
            {
                "OPKILN_SIM_SETTINGS": f"1 0 0 {supervisor.most_memory()}",
                "OPKILN_SIM_REPORT": str(self._report),
                "OPKILN_SIM_JOURNAL": str(self._journal),
            }
        )

    def start(self) -> None:
        self._ask(child.start, self.problem.name, self.solution)
        self.spent = 0.0

    def _ask(self, *call: object) -> Answer:
        begin = time.monotonic()
        try:
            return self.worker.ask(max(self.seconds - self.spent, 0.01), *call)  # type: ignore[arg-type]
        except Stopped as stopped:
            raise Stopped(stopped.ending, self.seconds) from None
        finally:
            self.spent += time.monotonic() - begin

    def run(self, case: ProblemCase, options: CallOptions, timed: bool = False) -> CaseResult:
        device = "cuda" if timed and self.solution.on_gpu else "cpu"
        arguments = self.problem.arguments(case, device)
        self._journal.unlink(missing_ok=True)
        if timed:
            answer = self._ask(child.run_timed, case, options)
        else:
            arrays = [x.numpy() if isinstance(x, Tensor) else x for x in arguments]
            answer = self._ask(child.run, arrays, options)
        report, expected = self.take_report(), self.problem.expected(case, arguments)
        got = None if answer.result is None else torch.from_numpy(answer.result).to(device)
        wrong = None if got is None else mismatch(got, expected)
        findings = [*map(_softened, report.findings), *answer.findings]
        if answer.launch_error and not report.findings:
            file, severity = str(self.solution.program.path), "error" if wrong else "warning"
            message = f"a call failed with: {answer.launch_error}"
            findings.append(Finding("bad-launch", severity, file, 0, message, "--sim says why"))
        return CaseResult(arguments, expected, answer, report, findings, got, wrong)

    def take_report(self) -> Report:
        text = self._report.read_text("utf-8", "replace") if self._report.exists() else ""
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
        path, limit = str(self.solution.program.path.absolute()), stopped.ending.limit
        # faulthandler escapes the non-ASCII characters of a path, so paths are compared escaped.
        frames = re.findall(r'File "(.*)", line (\d+) in', stopped.ending.stderr)
        lines = [
            int(line) for file, line in frames if ascii(path)[1:-1] in (file, ascii(file)[1:-1])
        ]
        kind = {None: "crash", "time": "timeout"}.get(limit, f"too-much-{limit}")
        return [*findings, Finding(kind, "error", path, next(iter(lines), 0), str(stopped), "")]


@contextlib.contextmanager
def runner_for(problem: Problem, solution: Solution, seconds: float) -> Iterator[SolutionRunner]:
    with scratch_folder() as folder:
        runner = SolutionRunner(problem, solution, seconds, folder)
        with runner.worker:
            yield runner


def _softened(finding: Finding) -> Finding:
    """Make an empty launch a warning. A GPU refuses it too, but there was no work to lose."""
    if isinstance(finding, EmptyLaunch):
        return replace(finding, severity="warning")
    return finding
