"""Run a solution on its problem's cases, smallest first, and reach a verdict."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from opkiln.core.errors import CompileError
from opkiln.sim.report import Finding
from opkiln.sim.staging import Program
from opkiln.workbench.judge import child, diagnosis, speed
from opkiln.workbench.judge.child import Manner
from opkiln.workbench.judge.diagnosis import Miss
from opkiln.workbench.judge.problem import Case, Problem
from opkiln.workbench.judge.runner import Result, Trial, trial_of
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.judge.speed import Speed
from opkiln.workbench.process.worker import Stopped, start_server

# A simulator stops at the first case past this many seconds, but never before the varied data.
_SIMULATED_SECONDS = 2.5
_GROWTH = 4  # the next case may take this many times as long
_MISSES = 5  # that a diagnosis looks at
_OUTPUT_KEPT = 4000
# With these the result means nothing. Others explain a wrong result, or condemn a lucky one.
_FAULTS = {"out-of-bounds", "misaligned", "barrier", "bad-launch", "bad-argument", "crash"}
_FAULTS |= {"assertion", "unsupported", "nram-overflow"}
_CHEATS = ("changed-input", "reduced-precision", "stray-work", "no-kernel")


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

    def note(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            if all(_identity(each) != _identity(finding) for each in self.findings):
                self.findings.append(finding)

    def fail(self, verdict: str, message: str) -> None:
        self.verdict, self.message = verdict, message


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.kind, finding.severity, finding.file, finding.line


def judge(
    problem: Problem,
    program: Program,
    simulate: bool = False,
    seconds: float = 60,
    timed: bool | None = None,
    compiled: bool = False,
) -> Judgement:
    """By default it is timed if it runs on a GPU. Raises for a file that cannot be read."""
    solution = Solution.of(problem, program, simulate)
    judgement = Judgement(problem.name, str(program.path), solution.language, solution.is_simulated)
    judgement.cases = len(problem.cases())
    start_server()
    try:
        with trial_of(problem, solution.built(problem), seconds) as trial:
            _try(judgement, trial, solution.on_gpu if timed is None else timed, compiled)
            printed = trial.worker.printed()
            stderr = printed.stderr.partition("Stack (most recent")[0].partition("Fatal Python")[0]
            judgement.output = (printed.stdout + stderr)[-_OUTPUT_KEPT:]
    except CompileError as error:
        judgement.fail("compile-error", str(error))
    return judgement


def _try(judgement: Judgement, trial: Trial, timed: bool, compiled: bool) -> None:
    try:
        trial.start()
        manner = _run_cases(judgement, trial)
        if manner and timed:
            _time(judgement, trial, manner, compiled)
    except Stopped as stopped:
        judgement.note(trial.last_words(stopped))
        judgement.fail(
            "timeout" if stopped.ending.limit == "time" else "runtime-error", str(stopped)
        )


def _run_cases(judgement: Judgement, trial: Trial) -> Manner | None:
    """Returns the manner in which the solution is right, if it is."""
    problem, manner, launches = trial.problem, Manner(), 0
    cases, last = problem.cases(), 0.0
    varied = max(at for at, case in enumerate(cases) if case.size == cases[at - 1].size)
    for at, case in enumerate(cases):
        if (
            at > varied
            and judgement.simulated
            and trial.spent + _GROWTH * last > _SIMULATED_SECONDS
        ):
            break
        judgement.case, before = problem.label(case, problem.arguments(case)), trial.spent
        result, manner = run_leniently(judgement, trial, case, manner)
        judgement.note(result.findings)
        if not result.ok:
            _condemn(judgement, trial, result, cases[at:], manner)
            return None
        judgement.passed, last = at + 1, trial.spent - before
        launches += result.answer.launches
    judgement.case = None
    if judgement.language == "triton":
        _check_triton(judgement, trial, launches)
    return manner if judgement.verdict == "accepted" else None


def run_leniently(
    judgement: Judgement, trial: Trial, case: Case, manner: Manner
) -> tuple[Result, Manner]:
    """Solutions count on two things that the interface does not promise. Either is granted."""
    result = trial.run(case, manner)
    if result.got is None and trial.solution.is_python and not manner.flat:
        again = trial.run(case, flat := replace(manner, flat=True))
        result, manner = (result, manner) if again.got is None else (again, flat)
    if result.ok or manner.zeroed or not trial.problem.sums:
        return result, manner
    again = trial.run(case, zeroed := replace(manner, zeroed=True))
    reads = [each for each in result.errors if each.kind == "uninitialized"]
    if trial.solution.solve and trial.solution.is_simulated:  # which sees the output being read
        adds = bool(reads) and all(each.kind != "uninitialized" for each in again.errors)
    else:
        adds = again.ok
    if not adds:
        return result, manner
    name = trial.problem.parameters[trial.problem.written].name
    where = (reads[0].file, reads[0].line) if reads else (judgement.file, 0)
    message = f"it adds to {name} and never zeroes it; it was judged on a zeroed buffer"
    hint = f"zero {name} in solve, with cudaMemset, cnrtMemset or zero_()"
    judgement.note([Finding("unzeroed-output", "warning", *where, message, hint)])
    return again, zeroed


def _condemn(
    judgement: Judgement, trial: Trial, result: Result, cases: Sequence[Case], manner: Manner
) -> None:
    faults = [finding for finding in result.errors if finding.kind in _FAULTS]
    stopped_early = result.got is None or faults
    unchecked: list[Result] = []
    if not stopped_early or all(finding.kind == "out-of-bounds" for finding in faults):
        unchecked = _rerun(trial, None if faults else result, cases, replace(manner, check=False))
    misses = [
        Miss(r.arguments, r.got, r.expected) for r in unchecked if r.wrong and r.got is not None
    ]
    mistake = diagnosis.known_mistake(trial.problem, misses)
    if result.wrong and not stopped_early:
        judgement.fail("wrong-answer", result.wrong)
        judgement.pattern = mistake or diagnosis.pattern(trial.problem, misses)
        return
    first = (faults or result.errors)[0]
    is_wrong = mistake or first.kind in _CHEATS
    judgement.fail(
        "wrong-answer" if is_wrong else "runtime-error", f"{first.kind}: {first.message}"
    )
    judgement.pattern = mistake
    ran_through = unchecked and unchecked[0].got is not None and not unchecked[0].report.errors
    if first.kind == "out-of-bounds" and ran_through and not misses:
        judgement.pattern = "the values are right, but a bounds check is missing"


def _rerun(
    trial: Trial, first: Result | None, cases: Sequence[Case], manner: Manner
) -> list[Result]:
    """The smallest case shows little, so look at the next ones. They may crash, unchecked."""
    results, until = [first] if first else [], trial.spent + 1
    with contextlib.suppress(Stopped):
        for case in cases[len(results) :]:
            if sum(bool(each.wrong) for each in results) == _MISSES or trial.spent > until:
                break
            results.append(trial.run(case, manner))
    return results


def _check_triton(judgement: Judgement, trial: Trial, launches: int) -> None:
    if not launches:
        message = "solve launches none of the file's Triton kernels"
        hint = "launch one, or remove them to have the file judged as PyTorch"
        judgement.note([Finding("no-kernel", "error", judgement.file, 0, message, hint)])
        judgement.fail("wrong-answer", message)
    elif judgement.simulated and (line := trial.worker.ask(trial.seconds, child.line_with_tf32)):
        message = "on a GPU this tl.dot rounds float32 to TF32, and the answer will be wrong"
        hint = 'pass input_precision="ieee" or "tf32x3"'
        judgement.note(
            [Finding("reduced-precision", "warning", judgement.file, line, message, hint)]
        )


def _time(judgement: Judgement, trial: Trial, manner: Manner, compiled: bool) -> None:
    for size in trial.problem.timed:
        trial.spent = 0.0
        try:
            measured = speed.measure(trial, size, manner, compiled)
        except speed.Refused as refusal:
            judgement.case = f"{refusal.case}, while it was timed"
            judgement.note(refusal.findings)
            return judgement.fail("wrong-answer", str(refusal))
        judgement.timings.append(measured)
        if measured.escaped:
            message = (
                "some work runs on another stream, so the time is that until the device is idle"
            )
            judgement.note([Finding("stray-work", "warning", judgement.file, 0, message, "")])
