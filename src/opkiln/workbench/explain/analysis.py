"""Apply the rules to what a simulator counted, and add the advice to an explanation."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from opkiln.core.contract import Operator
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.cuda.cost import CostModel
from opkiln.sim.cuda.effort import Series
from opkiln.sim.cuda.journal import Event
from opkiln.sim.staging import Program
from opkiln.workbench.explain import bang, cuda, host, source
from opkiln.workbench.explain.advice import WORTH_TELLING, Advice, Explanation
from opkiln.workbench.explain.examples import with_examples
from opkiln.workbench.explain.fixes import Facts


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
        explanation.findings += with_examples(advice, op, is_bang=True)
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
    explanation.findings += with_examples(advice, op, is_bang=False)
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
