"""What the judge finds, which is also the document that `--json` prints."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from opkiln.core.errors import OpkilnError
from opkiln.sim.report import Finding
from opkiln.workbench.judge.speed import Speed
from opkiln.workbench.process.supervisor import Ending, Stopped

_OUTPUT_KEPT = 4000
_NEW_STREAM = re.compile(r"\bStream\(|StreamCreate|getStreamFromPool|StreamPerThread")
# A finding of these kinds makes a wrong answer, and not a runtime error.
CHEATS = ("changed-input", "reduced-precision", "stray-work", "no-kernel", "lazy-result")


@dataclass
class Judgement:
    problem: str
    file: str
    language: str
    simulated: bool
    verdict: str = "accepted"  # or wrong-answer, compile-error, runtime-error or timeout
    message: str = ""
    case: str | None = None  # the smallest that fails
    pattern: str | None = None
    passed: int = 0
    cases: int = 0
    findings: list[Finding] = field(default_factory=list)
    timings: list[Speed] = field(default_factory=list)
    output: str = ""  # the end of what it printed
    largest: str | None = None  # the largest case whose every value was checked
    left_out: list[str] = field(default_factory=list)  # each case that was not, and why
    site_accepts: bool = False  # Only the accuracy rule fails it, and not the site's tolerance.
    speedup: float | None = None  # over PyTorch, as the geometric mean over `timings`
    # For a problem with its own reference, these count what one call ran, by name.
    kernels: dict[str, int] = field(default_factory=dict)  # the solution's own
    operators: dict[str, int] = field(default_factory=dict)  # PyTorch's

    def note(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if all(each.identity != finding.identity for each in self.findings):
                self.findings.append(finding)

    def warn(self, kind: str, message: str) -> None:
        self.note([Finding(kind, "warning", self.file, 0, message, "")])

    def add_timing(self, timing: Speed) -> None:
        self.timings.append(timing)
        ratios = (each.rivals_us["PyTorch"] / each.median_us for each in self.timings)
        self.speedup = statistics.geometric_mean(ratios)

    def note_streams(self, source: str) -> None:
        """Warn of a second stream. The source decides, since load can fake one in a timing."""
        if _NEW_STREAM.search(source):
            message = "it makes another stream, and work that it leaves there counts in its time"
            self.warn("stray-work", message)

    def check_supported(self) -> None:
        """Raise if the solution failed on something that a GPU has and the simulator lacks."""
        for finding in self.findings:
            if (finding.kind, finding.severity) == ("unsupported", "error"):
                raise OpkilnError(f"the simulator cannot judge this solution: {finding}")

    @staticmethod
    def verdict_at(stopped: Stopped) -> str:
        return "timeout" if stopped.ending.limit == "time" else "runtime-error"

    def keep_output(self, printed: Ending) -> None:
        stderr = printed.stderr.partition("Stack (most recent")[0].partition("Fatal Python")[0]
        self.output = (printed.stdout + stderr)[-_OUTPUT_KEPT:]

    def fail(self, verdict: str, message: str) -> None:
        self.verdict, self.message, self.site_accepts = verdict, message, False

    def fail_for_idle_kernels(self) -> None:
        message = "it launches none of the file's kernels"
        hint = "launch one, or remove them to have the file judged as PyTorch"
        self.note([Finding("no-kernel", "error", self.file, 0, message, hint)])
        self.fail("wrong-answer", message)
