"""Advise on CUDA kernels: price each possible fix with the cost model, and keep those that help."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from opkiln.sim.cuda.cost import CostModel
from opkiln.sim.cuda.effort import Effort, Series
from opkiln.sim.report import Site
from opkiln.workbench.explain.advice import Advice
from opkiln.workbench.explain.fixes import Facts, Fix, as_compiled, fixes_for, moved_bytes


class Priced(NamedTuple):
    """The running time of a series, and what each fix would save, over all of its launches."""

    series: Series
    us: float
    savings: list[tuple[Fix, float]]


@dataclass(frozen=True)
class SpotCost:
    kernel: str
    us: float


def price(
    model: CostModel,
    all_series: Sequence[Series],
    facts_of: Callable[[Series], Facts],
    least: tuple[int, int] | None,
) -> list[Priced]:
    """`least` has the bytes and flops that all of the kernels need between them, if it is known."""
    moved = [
        sum(moved_bytes(p.effort, p.warp.width) for p in s.spots if p.warp) for s in all_series
    ]
    total = sum(own * series.launches for own, series in zip(moved, all_series, strict=True))
    priced = []
    for series, own in zip(all_series, moved, strict=True):
        needed = (least[0] * own / total, least[1] * own / total) if least and total else None
        priced.append(_priced(model, series, replace(facts_of(series), needed=needed)))
    return priced


def _priced(model: CostModel, series: Series, facts: Facts) -> Priced:
    def us(fixes: Sequence[Fix]) -> float:
        state = as_compiled(series, facts)
        for fix in fixes:
            state = fix.change(*state)
        return series.launches * model.times(*state).running

    # One cost can hide another. So a fix's weight is the mean of what it saves as the first and as
    # the last, and the weights share out what all of them save together.
    before = us([])
    fixes = [fix for fix in fixes_for(series, facts) if us([fix]) < before]
    after = us(fixes)
    weights = [
        max(0, before - us([fix]) + us([other for other in fixes if other is not fix]) - after) / 2
        for fix in fixes
    ]
    scale = max(0, before - after) / (sum(weights) or 1)
    return Priced(series, before, [(fix, w * scale) for fix, w in zip(fixes, weights, strict=True)])


def advise(priced: Sequence[Priced], host_us: float) -> list[Advice]:
    """Return the fixes that are worth telling. `host_us` is the time in which the device idles."""
    total, advice = sum(each.us for each in priced) + host_us, []
    for kernel in dict.fromkeys(each.series.kernel for each in priced):
        own = [each for each in priced if each.series.kernel == kernel]
        savings = sorted((pair for each in own for pair in each.savings), key=lambda pair: -pair[1])
        merged: dict[object, tuple[Fix, float]] = {}
        for fix, us in savings:
            first, earlier = merged.get((fix.kind, fix.at), (fix, 0.0))
            merged[fix.kind, fix.at] = first, earlier + us
        for fix, us in merged.values():
            # A saving is weighed against the launches that it is in, and not those of other sizes.
            alike = [
                p for p in own if any((f.kind, f.at) == (fix.kind, fix.at) for f, _ in p.savings)
            ]
            if (share := us / sum(each.us for each in alike)) >= fix.least_share:
                text = f"{kernel}: {fix.message}", fix.hint
                plain = Advice(fix.kind, "warning", *fix.at, *text, us / total)
                advice.append(replace(plain, kernel=kernel, kernel_cost=share, warp=fix.warp))
    return advice


def causes(model: CostModel, priced: Sequence[Priced], host_us: float) -> dict[str, float]:
    """Split the time of the launches and the waits by kind of finding, and then by what is left."""
    all_series = [each.series for each in priced]
    running = sum(s.launches * model.times(s.effort, s.geometry).running for s in all_series)
    split: dict[str, float] = defaultdict(float)
    for fix, us in (pair for each in priced for pair in each.savings):
        split[fix.kind] += us
    rest = sum(each.us for each in priced) - sum(split.values())
    launches = model.queue_us(all_series) - running
    return {**split, "host-sync": host_us, "launches": launches, "the rest": rest}


def spot_costs(model: CostModel, all_series: Sequence[Series]) -> Iterator[Site]:
    """Share each kernel's time among its spots, by what a little less of each would save."""
    for series in all_series:
        whole = model.times(series.effort, series.geometry).running
        slopes = []
        for spot in series.spots:
            less = Effort(*(a - b / 100 for a, b in zip(series.effort, spot.effort, strict=True)))
            slopes.append(max(0, whole - model.times(less, series.geometry).running))
        scale = series.launches * whole / (sum(slopes) or 1)
        for spot, slope in zip(series.spots, slopes, strict=True):
            yield Site(spot.path, SpotCost(series.kernel, slope * scale))
