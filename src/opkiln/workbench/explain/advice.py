"""These are the records that make up an explanation."""

from dataclasses import dataclass, field, replace

from opkiln.core.errors import unknown_name
from opkiln.sim.cuda.cost import KernelEstimate
from opkiln.sim.cuda.effort import WarpAccess
from opkiln.sim.report import Finding, Report

# A finding that likely costs less than this share of its kernel's time is not worth telling.
WORTH_TELLING = 0.05


@dataclass(frozen=True)
class Advice(Finding):
    """A finding about speed. Its `message` is the evidence, and its `hint` is the fix."""

    likely_cost: float = 0.0  # an estimate, as a share of the time
    example: str = ""  # a variant of ours that shows the fix
    kernel: str = ""  # This is empty for host code.
    kernel_cost: float = 0.0  # the share of that kernel's own time, for CUDA and Triton
    warp: WarpAccess | None = None

    @property
    def cost_in_words(self) -> str:
        words = f"{self.likely_cost:.0%} of the time"
        if self.kernel_cost > self.likely_cost + 0.05:
            words += f" and {self.kernel_cost:.0%} of this kernel's"
        return f"{words}, by estimate"


@dataclass(frozen=True)
class LoopShare:
    kernel: str
    file: str
    line: int
    last_line: int
    depth: int
    share: float  # This is its share of the estimated cost of all kernels.


@dataclass
class Explanation:
    subject: str
    case: str  # what was run
    problem: str | None = None  # why it is wrong, if it is
    findings: list[Finding] = field(default_factory=list)
    loops: list[LoopShare] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    share_of_limit: float | None = None  # measured on a GPU
    kernels: list[KernelEstimate] = field(default_factory=list)  # for CUDA and Triton
    causes: dict[str, float] = field(default_factory=dict)  # They add up to a call's microseconds.
    report: Report = Report()  # noqa: RUF009 (it is frozen)

    def only(self, kernel: str) -> "Explanation":
        """Leave out the advice and the counts of all other kernels, and of the host."""
        report = self.report
        names = dict.fromkeys([k.kernel for k in self.kernels] + [k.kernel for k in report.kernels])
        if kernel not in names:
            raise unknown_name("kernel", kernel, names or ["(none ran)"], self.subject)
        return replace(
            self,
            findings=[f for f in self.findings if not isinstance(f, Advice) or f.kernel == kernel],
            loops=[loop for loop in self.loops if loop.kernel == kernel],
            kernels=[each for each in self.kernels if each.kernel == kernel],
            report=replace(
                report,
                traffic=tuple(row for row in report.traffic if row.kernel == kernel),
                lines=tuple(row for row in report.lines if row.kernel == kernel),
            ),
        )
