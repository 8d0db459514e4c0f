"""Run a solution on its problem's cases, smallest first, and reach a verdict."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from opkiln.core.errors import CompileError
from opkiln.sim.report import Finding
from opkiln.sim.staging import Program
from opkiln.workbench.judge import child, diagnosis, speed
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.diagnosis import Miss
from opkiln.workbench.judge.problem import Problem, ProblemCase
from opkiln.workbench.judge.runner import CaseResult, SolutionRunner, runner_for
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.judge.speed import Speed
from opkiln.workbench.process.supervisor import Stopped
from opkiln.workbench.process.worker import start_server

# A simulator stops at the first case past this many seconds, but never before the varied data.
_SIMULATED_SECONDS = 2.5
_GROWTH = 4  # The next case may take this many times as long as the last.
_MISSES = 5  # A diagnosis looks at up to this many wrong results.
_OUTPUT_KEPT = 4000
# After a finding of these kinds, the result means nothing. An error of any other kind explains a
# wrong result, or fails one that was right by luck.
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
    """Judge a solution, and by default time it if it runs on a GPU.

    A bad solution gets a verdict. Only a file that cannot be read or judged raises.
    """
    solution = Solution.of(problem, program, simulate)
    judgement = Judgement(problem.name, str(program.path), solution.language, solution.is_simulated)
    judgement.cases = len(problem.cases())
    start_server()
    try:
        with runner_for(problem, solution.built(problem), seconds) as runner:
            _check_and_time(
                judgement, runner, solution.on_gpu if timed is None else timed, compiled
            )
            printed = runner.worker.printed()
            stderr = printed.stderr.partition("Stack (most recent")[0].partition("Fatal Python")[0]
            judgement.output = (printed.stdout + stderr)[-_OUTPUT_KEPT:]
    except CompileError as error:
        judgement.fail("compile-error", str(error))
    return judgement


def _check_and_time(
    judgement: Judgement, runner: SolutionRunner, timed: bool, compiled: bool
) -> None:
    try:
        runner.start()
        options = _run_cases(judgement, runner)
        if options and timed:
            _time(judgement, runner, options, compiled)
    except Stopped as stopped:
        judgement.note(runner.findings_at_stop(stopped))
        judgement.fail(
            "timeout" if stopped.ending.limit == "time" else "runtime-error", str(stopped)
        )


def _run_cases(judgement: Judgement, runner: SolutionRunner) -> CallOptions | None:
    """Run the cases. Return the options under which all passed, or None if one failed."""
    problem, options, launches = runner.problem, CallOptions(), 0
    cases, last = problem.cases(), 0.0
    varied = max(at for at, case in enumerate(cases) if case.size == cases[at - 1].size)
    for at, case in enumerate(cases):
        if (
            at > varied
            and judgement.simulated
            and runner.spent + _GROWTH * last > _SIMULATED_SECONDS
        ):
            break
        judgement.case, before = problem.label(case, problem.arguments(case)), runner.spent
        result, options = run_leniently(judgement, runner, case, options)
        judgement.note(result.findings)
        if not result.ok:
            _fail(judgement, runner, result, cases[at:], options)
            return None
        judgement.passed, last = at + 1, runner.spent - before
        launches += result.answer.launches
    judgement.case = None
    if judgement.language == "triton":
        _check_triton(judgement, runner, launches)
    return options if judgement.verdict == "accepted" else None


def run_leniently(
    judgement: Judgement, runner: SolutionRunner, case: ProblemCase, options: CallOptions
) -> tuple[CaseResult, CallOptions]:
    """Run a case, and retry it with a flat or a zeroed output if the solution seems to need one.

    The interface promises neither, but many solutions count on them. This returns the result and
    the options to use from now on.
    """
    result = runner.run(case, options)
    if result.got is None and runner.solution.is_python and not options.flat:
        again = runner.run(case, flat := replace(options, flat=True))
        result, options = (result, options) if again.got is None else (again, flat)
    if result.ok or options.zeroed or not runner.problem.sums:
        return result, options
    again = runner.run(case, zeroed := replace(options, zeroed=True))
    reads = [each for each in result.errors if each.kind == "uninitialized"]
    if runner.solution.solve and runner.solution.is_simulated:  # A simulator sees the read.
        adds = bool(reads) and all(each.kind != "uninitialized" for each in again.errors)
    else:
        adds = again.ok
    if not adds:
        return result, options
    name = runner.problem.parameters[runner.problem.written].name
    where = (reads[0].file, reads[0].line) if reads else (judgement.file, 0)
    message = f"it adds to {name} and never zeroes it; it was judged on a zeroed buffer"
    hint = f"zero {name} in solve, with cudaMemset, cnrtMemset or zero_()"
    judgement.note([Finding("unzeroed-output", "warning", *where, message, hint)])
    return again, zeroed


def _fail(
    judgement: Judgement,
    runner: SolutionRunner,
    result: CaseResult,
    cases: Sequence[ProblemCase],
    options: CallOptions,
) -> None:
    """Set the verdict and the diagnosis for a failed case, which is the first of `cases`."""
    faults = [finding for finding in result.errors if finding.kind in _FAULTS]
    stopped_early = result.got is None or faults
    unchecked: list[CaseResult] = []
    if not stopped_early or all(finding.kind == "out-of-bounds" for finding in faults):
        unchecked = _rerun(runner, None if faults else result, cases, replace(options, check=False))
    misses = [
        Miss(r.arguments, r.got, r.expected) for r in unchecked if r.wrong and r.got is not None
    ]
    mistake = diagnosis.known_mistake(runner.problem, misses)
    if result.wrong and not stopped_early:
        judgement.fail("wrong-answer", result.wrong)
        judgement.pattern = mistake or diagnosis.pattern(runner.problem, misses)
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
    runner: SolutionRunner,
    first: CaseResult | None,
    cases: Sequence[ProblemCase],
    options: CallOptions,
) -> list[CaseResult]:
    """Run the next cases unchecked, since the smallest failing one shows little of a pattern.

    They may crash the child, which only ends the search.
    """
    results, until = [first] if first else [], runner.spent + 1
    with contextlib.suppress(Stopped):
        for case in cases[len(results) :]:
            if sum(bool(each.wrong) for each in results) == _MISSES or runner.spent > until:
                break
            results.append(runner.run(case, options))
    return results


def _check_triton(judgement: Judgement, runner: SolutionRunner, launches: int) -> None:
    if not launches:
        message = "solve launches none of the file's Triton kernels"
        hint = "launch one, or remove them to have the file judged as PyTorch"
        judgement.note([Finding("no-kernel", "error", judgement.file, 0, message, hint)])
        judgement.fail("wrong-answer", message)
    elif judgement.simulated and (line := runner.worker.ask(runner.seconds, child.line_with_tf32)):
        message = "on a GPU this tl.dot rounds float32 to TF32, and the answer will be wrong"
        hint = 'pass input_precision="ieee" or "tf32x3"'
        judgement.note(
            [Finding("reduced-precision", "warning", judgement.file, line, message, hint)]
        )


def _time(
    judgement: Judgement, runner: SolutionRunner, options: CallOptions, compiled: bool
) -> None:
    for size in runner.problem.timed:
        runner.spent = 0.0
        try:
            measured = speed.measure(runner, size, options, compiled)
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
