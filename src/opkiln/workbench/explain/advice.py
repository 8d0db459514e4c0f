"""These are the records that make up an explanation."""

from dataclasses import dataclass, field

from opkiln.sim.report import Finding, Report

# A finding that likely costs less than this share of the time is not worth telling.
WORTH_TELLING = 0.05


@dataclass(frozen=True)
class Advice(Finding):
    """A finding about speed. Its `message` is the evidence, and its `hint` is the fix."""

    likely_cost: float = 0.0  # an estimate, as a share of the time
    example: str = ""  # a variant of ours that shows the fix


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
    report: Report = Report()  # noqa: RUF009 (it is frozen)


def ranked(advice: list[Advice]) -> list[Advice]:
    """Return the advice that is worth telling, the most costly first."""
    return sorted(
        (each for each in advice if each.likely_cost >= WORTH_TELLING),
        key=lambda each: -each.likely_cost,
    )
