"""Run a solution on its problem's cases, smallest first, and reach a verdict."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from opkiln.core.errors import CompileError, OpkilnError
from opkiln.sim.report import Finding
from opkiln.sim.staging import Program, read_source
from opkiln.workbench.judge import budget, diagnosis, speed
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.judgement import CHEATS, Judgement
from opkiln.workbench.judge.memory import is_blank
from opkiln.workbench.judge.problem import Problem, ProblemCase
from opkiln.workbench.judge.runner import CaseResult, LeftOut, SolutionRunner, runner_for
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.process.supervisor import Stopped
from opkiln.workbench.process.worker import start_server
from opkiln.workbench.verify.guards import POISON

_MISSES = 5  # A diagnosis looks at up to this many wrong results,
_RERUNS = 12  # in up to this many cases.
# After a finding of these kinds, the result means nothing. An error of any other kind explains a
# wrong result, or fails one that was right by luck.
_FAULTS = {"out-of-bounds", "misaligned", "barrier", "bad-launch", "bad-argument", "crash"}
_FAULTS |= {"assertion", "unsupported", "nram-overflow"}


def judge(
    problem: Problem,
    program: Program,
    simulate: bool = False,
    seconds: float = 60,
    timed: bool | None = None,
    compiled: bool = False,
    site_tolerance: bool = False,
    cases: Sequence[ProblemCase] | None = None,
) -> Judgement:
    """Judge a solution, by default on all cases, and by default time it if it runs on a GPU.

    A bad solution gets a verdict. This raises only if the file cannot be read, or judged here.
    """
    solution, cases = Solution.of(problem, program, simulate), cases or problem.cases()
    judgement = Judgement(problem.name, str(program.path), solution.language, solution.is_simulated)
    judgement.cases = len(cases)
    start_server()
    try:
        with runner_for(problem, solution.built(problem), seconds) as runner:
            options = CallOptions(site_tolerance=site_tolerance)
            try:
                runner.start()
                options = _run_cases(judgement, runner, cases, options)
                if judgement.verdict == "accepted" and (
                    solution.on_gpu if timed is None else timed
                ):
                    _time(judgement, runner, options, compiled)
            except Stopped as stopped:
                judgement.note(runner.findings_at_stop(stopped))
                judgement.case = runner.label or None
                judgement.fail(judgement.verdict_at(stopped), str(stopped))
            judgement.keep_output(runner.worker.printed())
    except CompileError as error:
        judgement.fail("compile-error", str(error))
    judgement.check_supported()
    return judgement


def _run_cases(
    judgement: Judgement, runner: SolutionRunner, cases: Sequence[ProblemCase], options: CallOptions
) -> CallOptions:
    """Run the cases until one fails, and return the options under which the others passed."""
    problem, launches, calls = runner.problem, 0, []
    for at, case in enumerate(cases):
        try:
            result, options = _run_leniently(judgement, runner, case, options)
        except LeftOut as why:
            judgement.note(each for each in runner.take_report().errors if each.kind != "crash")
            judgement.left_out.append(f"{runner.label}: {why}")
            runner.restart()
            continue
        judgement.note(result.findings)
        launches += result.answer.launches
        if not result.ok:
            is_close = not result.errors and result.comparison.is_within_site_tolerance
            if judgement.verdict == "accepted":
                judgement.case = runner.label
                _fail(judgement, runner, result, cases[at:], options)
            # The other cases show whether the site's tolerance would accept it.
            judgement.site_accepts = is_close and runner.worker.is_alive
            if not judgement.site_accepts:
                return options
            options = replace(options, site_tolerance=True)
        elif result.comparison.left_out:
            judgement.left_out.append(f"{runner.label}: {result.comparison.left_out}")
        elif judgement.verdict == "accepted":
            judgement.passed, judgement.largest = judgement.passed + 1, runner.label
            if problem.across and result.got:
                outputs = zip(problem.outputs.split(), result.got, strict=True)
                calls.append(problem.by_name(result.arguments) | dict(outputs))
    if judgement.verdict == "accepted":
        if not judgement.passed:
            raise OpkilnError(f"no case can be judged here; {judgement.left_out[0]}")
        if error := next((each for each in judgement.findings if each.severity == "error"), None):
            judgement.fail("runtime-error", f"{error.kind}: {error.message}")
        elif problem.across and (complaint := problem.across(calls)):
            judgement.fail("wrong-answer", complaint)
    if judgement.language == "triton" and not launches:
        judgement.fail_for_idle_kernels()
    return options


def _run_leniently(
    judgement: Judgement, runner: SolutionRunner, case: ProblemCase, options: CallOptions
) -> tuple[CaseResult, CallOptions]:
    """Run a case, and retry it with other shapes or zeroed outputs if the solution needs them.

    The interface promises neither, but many solutions count on them. This returns the result and
    the options to use from now on.
    """
    problem, result = runner.problem, runner.run(case, options)
    if result.got is None and runner.solution.is_python and not options.other_shapes:
        again = runner.run(case, other := replace(options, other_shapes=True))
        result, options = (result, options) if again.got is None else (again, other)
    is_close = result.comparison.is_within_site_tolerance and not result.errors
    if result.ok or is_close or options.zeroed or problem.in_place or not problem.sums:
        return result, options
    if result.got is None or any(each.kind in _FAULTS for each in result.errors):
        return result, options
    again = runner.run(case, zeroed := replace(options, zeroed=True))
    reads = [each for each in result.errors if each.kind == "uninitialized"]
    reads_no_more = reads and all(each.kind != "uninitialized" for each in again.errors)
    if not (reads_no_more or again.ok or again.comparison.is_within_site_tolerance):
        return result, options
    if not reads and not any(each.any() for each in again.got or ()):
        return result, options  # A solution that does nothing would do as well.
    name = " or ".join(problem.outputs.split())
    where = (reads[0].file, reads[0].line) if reads else (judgement.file, 0)
    message = (
        f"it counts on zeros in {name} and never writes them; it was judged on a zeroed buffer"
    )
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
    misses = [each.comparison.miss for each in unchecked if each.comparison.miss]
    mistake = diagnosis.known_mistake(runner.problem, misses)
    if result.wrong and not stopped_early:
        judgement.fail("wrong-answer", result.wrong)
        mistake = mistake or _unwritten_source(runner, result, cases[0], options)
        judgement.pattern = mistake or diagnosis.pattern(runner.problem, misses)
        return
    first = (faults or result.errors)[0]
    is_wrong = mistake or first.kind in CHEATS
    judgement.fail(
        "wrong-answer" if is_wrong else "runtime-error", f"{first.kind}: {first.message}"
    )
    judgement.pattern = mistake
    is_right = unchecked and all(each.got and not each.wrong for each in unchecked)
    is_overrun = first.kind == "out-of-bounds" and is_right and not unchecked[0].report.errors
    if is_overrun and diagnosis.overruns_an_argument(runner.problem, first.message):
        judgement.pattern = "the values are right, but a bounds check is missing"


def _unwritten_source(
    runner: SolutionRunner, result: CaseResult, case: ProblemCase, options: CallOptions
) -> str | None:
    """Tell an output that was never written from one that was computed from unwritten memory.

    Both hold the poison's NaN, but only the second holds it after it has started as zeros.
    """

    def has_poison(result: CaseResult) -> bool:
        return any(x.is_floating_point() and is_blank(x, x, POISON).any() for x in result.got or ())

    if runner.solution.is_python and runner.worker.is_alive and has_poison(result):
        with contextlib.suppress(Stopped, LeftOut):
            if has_poison(runner.run(case, replace(options, zeroed=True))):
                return "the NaNs come from memory that nothing wrote, such as that of torch.empty"
    return None


def _rerun(
    runner: SolutionRunner,
    first: CaseResult | None,
    cases: Sequence[ProblemCase],
    options: CallOptions,
) -> list[CaseResult]:
    """Run the next small cases unchecked, since the smallest failing one shows little of a pattern.

    They may crash the child, which only ends the search.
    """
    problem, results = runner.problem, [first] if first else []
    with contextlib.suppress(Stopped):
        for case in cases[len(results) : _RERUNS]:
            if sum(bool(each.wrong) for each in results) == _MISSES or case.size in problem.timed:
                break
            if budget.is_large(problem, problem.arguments(case), runner.solution):
                break
            results.append(runner.run(case, options))
    return results


def _time(
    judgement: Judgement, runner: SolutionRunner, options: CallOptions, compiled: bool
) -> None:
    judgement.note_streams(read_source(runner.solution.program.path))
    for at, size in enumerate(runner.problem.timed):
        runner.spent = 0.0
        try:
            measured = speed.measure(runner, size, options, compiled)
        except (speed.Refused, Stopped) as failure:
            if at:  # This size is ours, and may lie beyond what the problem asks for.
                return judgement.warn(
                    "not-timed", f"at {runner.label}, past the usual size: {failure}"
                )
            if isinstance(failure, Stopped):
                raise
            judgement.case = f"{failure.case}, while it was timed"
            judgement.note(failure.findings)
            return judgement.fail("wrong-answer", str(failure))
        judgement.add_timing(measured)
