"""The CPU variants of attention and its gradients, best first."""

from collections.abc import Callable

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import widened
from opkiln.core.plan import Argument, Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.attention import EXTENDED, GRADS, MASK_GRADS, PLAIN
from opkiln.ops.attention.naive import NAIVE
from opkiln.ops.attention.problem import Problem

_source = sources_beside(__file__)
_FEW_QUERIES = 8
_TILE_QUERIES = 128  # as in blocks.h
_WANTED_PARTS = 16  # The backward pass makes work for this many threads, if the queries allow.


def _launch(problem: Problem, file: str, kernel: str, *rest: Argument) -> Launch:
    kind, argument = problem.encode(may_scale_late=False)
    return Launch(_source(file, f"attention_{kernel}", kind), (argument, *rest))


def _simply(file: str, kernel: str) -> Callable[[Call], Work]:
    return lambda call: Work((_launch(Problem.of(call), file, kernel),))


def _has_few_queries(call: Call) -> bool:
    return call.tensor("q").shape[-2] <= _FEW_QUERIES


def _few_needs(call: Call) -> str | None:
    problem = Problem.of(call)
    return "no dropout and no window" if problem.dropout_p or problem.window[0] >= 0 else None


def _backward(plan: PlanBuilder) -> None:
    problem = Problem.of(plan.call)
    groups, members = (space.count for space in problem.spaces)
    tiles = members * ceil_div(problem.queries, _TILE_QUERIES)
    parts = max(1, min(tiles // 2, ceil_div(_WANTED_PARTS, max(groups, 1))))
    sums = plan.reserve(
        groups * parts * problem.keys * 2 * problem.head_size, widened(problem.dtype)
    )
    plan.add(_launch(problem, "blocked_grad.cpp", "blocked_grad", sums, INDEX64(parts)))


_FEW = Variant("few", _simply("few.cpp", "few"), _few_needs, suits=_has_few_queries)
_BLOCKED = Variant("blocked", _simply("blocked.cpp", "blocked"))
register(PLAIN.forward, EXTENDED.forward, cpu=[_FEW, _BLOCKED, NAIVE])
# The gradient computes the scores again as `blocked` does, and must find the same bits.
register(PLAIN.with_stats, EXTENDED.with_stats, cpu=[_BLOCKED, _FEW, NAIVE])
register(*GRADS, cpu=[Variant("blocked", PlanBuilder.planner(_backward)), NAIVE])
register(
    *MASK_GRADS, cpu=[Variant("blocked", _simply("blocked_grad.cpp", "blocked_mask_grad")), NAIVE]
)
