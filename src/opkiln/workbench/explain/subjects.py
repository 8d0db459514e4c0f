"""Run a user's script, program or solution in a simulator, and explain what was counted."""

import math
from dataclasses import replace
from pathlib import Path

from opkiln.sim.report import Counting, Report
from opkiln.sim.staging import Program
from opkiln.workbench.explain.advice import Explanation
from opkiln.workbench.explain.analysis import explain_source, explain_triton
from opkiln.workbench.explain.triton_solutions import launches_of
from opkiln.workbench.judge import speed, verdict
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.problem import Problem
from opkiln.workbench.judge.runner import runner_for
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.process.worker import Worker
from opkiln.workbench.run.program import Settings, run_simulated
from opkiln.workbench.run.python import run_python


def explain_script(path: Path, arch: int | None, settings: Settings) -> Explanation:
    outcome = run_python(path, arch, True, replace(settings, count=Counting.EVERY_BLOCK))
    explanation = Explanation(str(path), "the whole script", report=outcome.report)
    explanation.findings += outcome.report.findings
    if not outcome.ok:
        reason = outcome.problem or "the simulator found an error"
        explanation.problem = "\n".join([reason, *outcome.stderr.splitlines()[-5:]])
        return explanation
    return explain_triton(explanation, arch)


def explain_program(program: Program, settings: Settings) -> Explanation:
    outcome = run_simulated(program, replace(settings, count=Counting.CHECKED_BLOCKS, journal=True))
    explanation = Explanation(str(program.path), "the whole program", report=outcome.report)
    explanation.findings += outcome.report.findings
    explanation.notes += (
        f"{each}; the estimates rest on those." for each in outcome.report.samples
    )
    if not outcome.ok:
        explanation.problem = outcome.problem or "the simulator found an error"
    if outcome.status is None or outcome.report.errors:
        return explanation
    return explain_source(explanation, program, outcome.events)


def explain_solution(
    problem: Problem, program: Program, simulate: bool, seconds: float
) -> Explanation:
    judgement = verdict.judge(problem, program, simulate, seconds, cases=problem.cases()[:-1])
    explanation = Explanation(str(program.path), judgement.case or "", findings=judgement.findings)
    if judgement.verdict != "accepted":
        words = [judgement.verdict, judgement.message, judgement.pattern]
        explanation.problem = "; ".join(filter(None, words))
        return explanation
    for timing in judgement.timings[-1:]:
        explanation.share_of_limit = timing.share_of_limit
    solution = Solution.of(problem, replace(program, is_counted=True), simulate=True)
    if solution.language == "pytorch":
        explanation.notes.append("It is right. PyTorch's operators have no counts by line.")
        return explanation
    case = problem.case_of(problem.probe or problem.sizes[-1])
    op = problem.binding.op if problem.binding else None
    if solution.language == "triton":
        with Worker() as worker:
            asked = problem.name, program.path, case, program.arch
            explanation.report = Report(series=worker.ask(seconds, launches_of, *asked))
        explanation.case = problem.label(case, arguments := problem.arguments(case))
        return explain_triton(explanation, program.arch, op, speed.least_work(problem, arguments))
    with runner_for(problem, solution.built(problem), seconds) as runner:
        runner.start()
        zeroed = any(finding.kind == "unzeroed-output" for finding in judgement.findings)
        # A warm-up call keeps one-time work, such as allocating scratch, out of the counts.
        runner.run(problem.cases()[0], CallOptions(zeroed))
        result, events = runner.run(case, CallOptions(zeroed, count=True)), runner.events()
    explanation.case, explanation.report = problem.label(case, result.arguments), result.report
    if not result.ok:
        explanation.findings += result.errors
        explanation.problem = result.wrong or result.errors[0].message
        return explanation
    least = speed.least_work(problem, result.arguments)
    growth = math.prod(problem.timed[0]) / math.prod(case.size)
    return explain_source(explanation, solution.program, events, op, least, growth)
