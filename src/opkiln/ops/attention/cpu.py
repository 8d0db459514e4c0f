"""The CPU variants of attention and its gradients, best first."""

from collections.abc import Callable

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.dtypes import widened
from opkiln.core.plan import Argument, Launch, Work
from opkiln.core.registry import Call, Variant
from opkiln.ops.attention.naive import NAIVE
from opkiln.ops.attention.problem import Problem, source

_FEW_QUERIES = 8
_TILE_QUERIES = 128  # as in blocks.h
_SHARES = 16  # the backward pass makes work for this many threads, if the queries allow


def _launch(problem: Problem, file: str, kernel: str, *rest: Argument) -> Launch:
    scoring = problem.scoring if "mask" in problem.views else "Scaled"
    kind, argument = problem.without("notes").encode(scoring)
    return Launch(source(file, f"attention_{kernel}", kind), (argument, *rest))


def _simply(file: str, kernel: str) -> Callable[[Call], Work]:
    return lambda call: Work((_launch(Problem.of(call), file, kernel),))


def _has_few_queries(call: Call) -> bool:
    return call.inputs[0].shape[-2] <= _FEW_QUERIES


def _backward(call: Call) -> Work:
    problem = Problem.of(call)
    groups, members = (space.count for space in problem.spaces)
    tiles = members * ceil_div(problem.queries, _TILE_QUERIES)
    parts = max(1, min(tiles // 2, ceil_div(_SHARES, max(groups, 1))))
    sums = groups * parts * problem.keys * 2 * problem.head_size
    launch = _launch(problem, "blocked_grad.cpp", "blocked_grad", call.scratch(), INDEX64(parts))
    return Work((launch,), (sums * widened(problem.dtype).itemsize,))


FORWARD = (
    Variant("few", _simply("few.cpp", "few"), suits=_has_few_queries),
    Variant("blocked", _simply("blocked.cpp", "blocked")),
    NAIVE,
)
BACKWARD = (Variant("blocked", _backward), NAIVE)
MASK_BACKWARD = (Variant("blocked", _simply("blocked_grad.cpp", "blocked_mask_grad")), NAIVE)
