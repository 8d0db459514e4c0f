"""Gather the evidence on a solution, a program or one of our variants, and apply the rules."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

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
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.cuda.cost import CostModel
from opkiln.sim.cuda.effort import Resources, Series
from opkiln.sim.cuda.journal import Event
from opkiln.sim.report import Counting, Report, joined
from opkiln.sim.staging import Program
from opkiln.workbench.explain import bang, cuda, host, source
from opkiln.workbench.explain.advice import WORTH_TELLING, Advice, Explanation
from opkiln.workbench.explain.fixes import Facts
from opkiln.workbench.explain.triton_solutions import launches_of
from opkiln.workbench.judge import speed, verdict
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.problem import Problem
from opkiln.workbench.judge.runner import runner_for
from opkiln.workbench.judge.solution import Solution
from opkiln.workbench.measure import limits
from opkiln.workbench.process.worker import Worker
from opkiln.workbench.run.program import Settings, run_simulated
from opkiln.workbench.run.python import run_python
from opkiln.workbench.support.cards import chosen_arch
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
    "divergence": "sum --variant naive",
    "atomic-contention": "sum --variant shuffle",
    "spill": "matmul --variant registers",
}
_ALWAYS_THE_EXAMPLE = ("uncoalesced", "bank-conflict", "spill", "divergence", "atomic-contention")
_BANG_EXAMPLES = {"redundant-traffic": "softmax --backend bang --variant tuned"}


def _with_examples(advice: list[Advice], op: Operator | None, is_bang: bool) -> list[Advice]:
    """Rank the advice, and give each piece a variant of ours that shows its fix."""
    backend = "bang" if is_bang else "cuda"
    own = op and _best(op, backend)

    def example(kind: str) -> str:
        if op and own and (is_bang or kind not in _ALWAYS_THE_EXAMPLE):
            return f"{op.base}{' --backend bang' if is_bang else ''} --variant {own}"
        if is_bang:
            return _BANG_EXAMPLES.get(kind, "add --backend bang --variant pipelined")
        return _EXAMPLES.get(kind, _EXAMPLES["narrow-access"])

    ranked = sorted(advice, key=lambda each: -each.likely_cost)
    return [replace(each, example=example(each.kind)) for each in ranked]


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
    growth: float | None = None,
) -> Explanation:
    """Add advice and loop shares to an explanation that holds the report of a user's file.

    A call at its usual size is `growth` times the one that ran. A whole program has None.
    """
    report = explanation.report
    if program.is_bang:
        advice = bang.advise(report, least and least[0])
        explanation.loops = source.loop_shares(program, report.sites, lambda c: c.estimated_busy_ns)
        explanation.findings += _with_examples(advice, op, is_bang=True)
        return explanation
    model = CostModel(program.arch or DEFAULT_ARCH)
    if (resources := source.resources_of(program, model.card.arch)) is None:
        explanation.notes.append(
            "Registers and spills are unknown: they need nvcc, and plain CUDA."
        )
    doubles, arrays = source.doubles_in(program), source.shared_arrays(program)

    def facts_of(series: Series) -> Facts:
        spans = [at for spot in series.spots for at in spot.path]
        own = [at for at in doubles if source.is_near(at, spans)]
        used = {name: a for each in arrays.values() for name, a in each.items()}
        used |= arrays.get(series.kernel, {})
        return Facts(model.card, (resources or {}).get(series.kernel), own, used)

    stalls = host.stalls(events, growth is not None, source.has_host_clock(program))
    explain_kernels(explanation, model, facts_of, op, least, stalls, growth or 1)
    spots = list(cuda.spot_costs(model, report.series))
    explanation.loops = source.loop_shares(program, spots, lambda spot: spot.us)
    return explanation


def explain_kernels(
    explanation: Explanation,
    model: CostModel,
    facts_of: Callable[[Series], Facts],
    op: Operator | None,
    least: tuple[int, int] | None,
    stalls: Sequence[host.Stall] = (),
    growth: float = 1,
) -> None:
    """Add the estimates and the advice for the CUDA or Triton launches in the report."""
    all_series = explanation.report.series
    priced = cuda.price(model, all_series, facts_of, least)
    # A wait does not grow with the input, so it is weighed against a call of the usual size.
    host_us = sum(stall.us for stall in stalls) / growth
    advice, total = cuda.advise(priced, host_us), sum(each.us for each in priced) + host_us
    if least:  # The kernels of one call are judged together, and those of a program each by itself.
        advice = [each for each in advice if each.likely_cost >= WORTH_TELLING]
    for at, message, hint, us in stalls:
        if us >= WORTH_TELLING * total:
            advice.append(Advice("host-sync", "warning", *at, message, hint, us / growth / total))
    explanation.findings += _with_examples(advice, op, is_bang=False)
    explanation.kernels = list(map(model.estimate, all_series))
    explanation.causes = cuda.causes(model, priced, sum(stall.us for stall in stalls))
    if all_series:
        explanation.notes.append(f"Times and costs are estimates for sm_{model.card.arch}.")


def explain_triton(
    explanation: Explanation,
    arch: int | None,
    op: Operator | None = None,
    least: tuple[int, int] | None = None,
) -> Explanation:
    """Add advice to an explanation that holds the report of some Python."""
    model, report = CostModel(arch or DEFAULT_ARCH), explanation.report
    repeated = Counter(series for series in report.series if series.is_triton)
    merged = tuple(replace(series, launches=count) for series, count in repeated.items())
    explanation.report = replace(report, series=merged)
    explain_kernels(explanation, model, lambda s: Facts(model.card, s.compiled), op, least)
    explanation.notes.append(
        "Only Triton's launches are counted, and not PyTorch's operators or extensions."
        if merged
        else "It launches no Triton kernel, so nothing was counted."
    )
    return explanation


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
    explanation.findings += report.findings
    if backend == "bang":
        explanation.findings += _with_examples(bang.advise(report, least[0]), op, is_bang=True)
        return explanation
    model = CostModel(chosen_arch() or DEFAULT_ARCH)
    resources: dict[str, Resources] = {}
    try:
        for step in (step for step in plan.steps if isinstance(step, Launch)):
            resources |= source.resources_in(compile_kernel(step.source, model.card.arch).report)
    except OpkilnError:
        explanation.notes.append("Registers and spills are unknown: they need NVRTC.")
    explain_kernels(
        explanation,
        model,
        lambda series: Facts(model.card, resources.get(series.kernel)),
        op,
        least,
    )
    return explanation
