"""Gather the evidence on a solution, a program or one of our variants, and apply the rules."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from opkiln.backends import runtime_for
from opkiln.backends.checking import checking
from opkiln.backends.cuda.compiler import compile_kernel
from opkiln.core.contract import Operator, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Launch
from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.dispatch.direct import forget_plans
from opkiln.dispatch.planning import recording
from opkiln.dispatch.routes import run
from opkiln.sim.cuda.journal import Event
from opkiln.sim.lines import Line
from opkiln.sim.report import joined
from opkiln.sim.staging import Program
from opkiln.workbench.explain import bang, cuda, source
from opkiln.workbench.explain.advice import Advice, Explanation, ranked
from opkiln.workbench.judge import speed, verdict
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.problem import Problem
from opkiln.workbench.judge.runner import runner_for
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.measure import limits
from opkiln.workbench.run.program import Settings, run_simulated
from opkiln.workbench.support.plans import plans_of
from opkiln.workbench.support.workloads import label_of, shapes_of, workloads
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch

# These examples serve where the operator is unknown, or its own kernels do not show the fix.
_EXAMPLES = {
    "uncoalesced": "transpose --variant swizzled",
    "bank-conflict": "transpose --variant swizzled",
    "narrow-access": "add --variant vectorized",
    "redundant-traffic": "softmax --variant block",
    "double-math": "geglu --variant vectorized",
    "spill": "matmul --variant registers",
}
_BANG_EXAMPLES = {"redundant-traffic": "softmax --backend bang --variant tuned"}


def _with_examples(advice: list[Advice], op: Operator | None, is_bang: bool) -> list[Advice]:
    """Rank the advice, and give each piece a variant of ours that shows its fix."""
    backend = "bang" if is_bang else "cuda"
    own = op and _best(op, backend)

    def example(kind: str) -> str:
        if op and own and (is_bang or kind not in ("uncoalesced", "bank-conflict", "spill")):
            return f"{op.base}{' --backend bang' if is_bang else ''} --variant {own}"
        if is_bang:
            return _BANG_EXAMPLES.get(kind, "add --backend bang --variant pipelined")
        return _EXAMPLES.get(kind, _EXAMPLES["narrow-access"])

    return [replace(each, example=example(each.kind)) for each in ranked(advice)]


def _best(op: Operator, backend: str) -> str | None:
    """Return the default variant for the operator's first workload, on the simulated device."""
    target = runtime_for(backend, torch.device("cpu")).target
    plans = (
        plans_of(op, shapes_of(each), target, None, backward=False)[0]
        for each in workloads(op, backend)
    )
    return next((plan.variant for plan in plans), None)


def explain_source(
    explanation: Explanation,
    program: Program,
    events: Sequence[Event],
    op: Operator | None = None,
    least: tuple[int, int] | None = None,
    call_bytes: float | None = None,
) -> Explanation:
    """Add advice and loop shares to an explanation that holds the report of a user's file."""
    report = explanation.report
    if program.is_bang:
        advice = bang.advise(report, least and least[0])
        explanation.loops = source.loop_shares(program, report.sites, lambda c: c.estimated_busy_ns)
    else:
        if (resources := source.resources_of(program)) is None:
            explanation.notes.append(
                "Registers and spills are unknown: they need nvcc, and plain CUDA."
            )
        doubles = source.doubles_in(program)
        evidence = cuda.Evidence(
            report.traffic, events, resources or {}, doubles, least, call_bytes
        )
        advice = cuda.advise(evidence)
        explanation.loops = source.loop_shares(program, report.sites, cuda.cost_of)
    explanation.findings += _with_examples(advice, op, program.is_bang)
    return explanation


def explain_program(program: Program, settings: Settings) -> Explanation:
    outcome = run_simulated(program, replace(settings, count=True, journal=True))
    explanation = Explanation(str(program.path), "the whole program", report=outcome.report)
    explanation.findings += outcome.report.findings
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
    solution = Solution.of(problem, program, simulate=True)
    if solution.is_python:
        explanation.notes.append("It is right. Counts by line exist only for CUDA and BANG C.")
        return explanation
    case = problem.case_of(problem.probe or problem.sizes[-1])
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
    call_bytes = least[0] * math.prod(problem.timed[0]) / math.prod(case.size)
    op = problem.binding.op if problem.binding else None
    return explain_source(explanation, solution.program, events, op, least, call_bytes)


def explain_variant(
    op: Operator, workload: Workload, backend: str, variant: str | None
) -> Explanation:
    if backend not in ("cuda", "bang"):
        raise OpkilnError(f"explain reads the simulators' counts, and {backend} has none")
    arguments = workload.arguments(Samples.seeded(workload.dtype), workload.shape)
    expected = oracle.expected_outputs(op, arguments)
    forget_plans()
    with checking(count=True) as reports, recording() as planned:
        got = as_tuple(run(op, arguments, backend, variant))
    report = joined(reports)
    (plan,) = (each.plan for each in planned)
    subject = f"{op.base} {backend} {plan.variant}"
    explanation = Explanation(
        subject, label_of(workload), first_mismatch(got, expected), report=report
    )
    least = limits.cost(op, arguments, expected, backward=False)
    if backend == "bang":
        advice = bang.advise(report, least[0])
    else:
        launches = [step for step in plan.steps if isinstance(step, Launch)]
        events = list(map(_event, launches))
        resources: dict[str, cuda.Resources] = {}
        try:
            for step in launches:
                resources |= source.resources_in(compile_kernel(step.source, source.ARCH).report)
        except OpkilnError:
            explanation.notes.append("Registers and spills are unknown: they need NVRTC.")
        advice = cuda.advise(cuda.Evidence(report.traffic, events, resources, (), least))
    explanation.findings = [*report.findings, *_with_examples(advice, op, backend == "bang")]
    return explanation


def _event(step: Launch) -> Event:
    kernel = step.source.entry.partition("<")[0]
    blocks, threads = math.prod(step.grid), math.prod(step.block)
    return Event("launch", Line("", 0), kernel, blocks, threads, step.shared_bytes)
