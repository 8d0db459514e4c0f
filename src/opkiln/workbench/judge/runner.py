"""The parent's side of one solution's child: run a case, and gather what went wrong."""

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
from opkiln.workbench.judge.child import Answer, Manner
from opkiln.workbench.judge.problem import Case, Problem
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.process import supervisor
from opkiln.workbench.process.worker import Stopped, Worker
from opkiln.workbench.verify.accuracy import Expected, mismatch


@dataclass(frozen=True)
class Result:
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


class Trial:
    """`run` raises Stopped if the child dies or the time is up."""

    def __init__(self, problem: Problem, solution: Solution, seconds: float, folder: Path) -> None:
        self.problem, self.solution, self.seconds = problem, solution, seconds
        self.spent = 0.0  # by the user's code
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

    def run(self, case: Case, manner: Manner, timed: bool = False) -> Result:
        device = "cuda" if timed and self.solution.on_gpu else "cpu"
        arguments = self.problem.arguments(case, device)
        self._journal.unlink(missing_ok=True)
        if timed:
            answer = self._ask(child.run_timed, case, manner)
        else:
            arrays = [x.numpy() if isinstance(x, Tensor) else x for x in arguments]
            answer = self._ask(child.run, arrays, manner)
        report, expected = self.take_report(), self.problem.expected(case, arguments)
        got = None if answer.result is None else torch.from_numpy(answer.result).to(device)
        wrong = None if got is None else mismatch(got, expected)
        findings = [*map(_softened, report.findings), *answer.findings]
        if answer.launch_error and not report.findings:
            file, severity = str(self.solution.program.path), "error" if wrong else "warning"
            message = f"a call failed with: {answer.launch_error}"
            findings.append(Finding("bad-launch", severity, file, 0, message, "--sim says why"))
        return Result(arguments, expected, answer, report, findings, got, wrong)

    def take_report(self) -> Report:
        text = self._report.read_text("utf-8", "replace") if self._report.exists() else ""
        self._report.unlink(missing_ok=True)
        return read_report(text, self.solution.image)

    def events(self) -> list[Event]:
        """What the host asked of the simulated device, in the last run."""
        text = self._journal.read_text("utf-8", "replace") if self._journal.exists() else ""
        return read_journal(text, self.solution.image)

    def last_words(self, stopped: Stopped) -> list[Finding]:
        """Where the child was when it stopped, if anything says."""
        findings = list(self.take_report().findings)
        if any(finding.kind in ("crash", "timeout") for finding in findings):
            return findings
        path, limit = str(self.solution.program.path.absolute()), stopped.ending.limit
        # Python's faulthandler escapes a name's other characters, so any frame of a user's will do.
        frames = re.findall(r'File "(.*)", line (\d+) in', stopped.ending.stderr)
        lines = [
            int(line) for file, line in frames if ascii(path)[1:-1] in (file, ascii(file)[1:-1])
        ]
        kind = {None: "crash", "time": "timeout"}.get(limit, f"too-much-{limit}")
        return [*findings, Finding(kind, "error", path, next(iter(lines), 0), str(stopped), "")]


@contextlib.contextmanager
def trial_of(problem: Problem, solution: Solution, seconds: float) -> Iterator[Trial]:
    with scratch_folder() as folder:
        trial = Trial(problem, solution, seconds, folder)
        with trial.worker:
            yield trial


def _softened(finding: Finding) -> Finding:
    """A launch of no blocks fails on a GPU too, which harms no program with nothing to do."""
    if isinstance(finding, EmptyLaunch):
        return replace(finding, severity="warning")
    return finding
