"""Split the keys of few queries among blocks, and launch the merge in split_kv.cuh."""

import math
from collections.abc import Callable

from opkiln.backends.indexing import ceil_div
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.plan import NULL, Launch, constant
from opkiln.ops.attention.problem import Problem

_MOST_PARTIAL_BYTES = 4 << 20


def _partial_bytes(problem: Problem) -> int:
    """Return the scratch that one split of the keys takes."""
    return math.prod(problem.heads) * problem.queries * (problem.head_size + 2) * 4


def most_splits(problem: Problem) -> int:
    return _MOST_PARTIAL_BYTES // _partial_bytes(problem)


def add(
    plan: PlanBuilder, problem: Problem, splits: int, step: int, launch: Callable[..., Launch]
) -> None:
    """Add `launch(splits, the partials, the keys of a split)`, and the merge if there are several.

    A split's keys are a multiple of `step`.
    """
    keys_of_split = max(1, ceil_div(problem.keys_seen, max(splits, 1) * step)) * step
    splits = max(1, ceil_div(problem.keys_seen, keys_of_split))
    partials = plan.reserve(splits * _partial_bytes(problem)) if splits > 1 else NULL
    plan.add(launch(splits, partials, constant("i", keys_of_split)))
    if splits > 1:
        kind, argument = problem.encode()
        slices = 1 if splits <= 4 else 4 if splits <= 32 else 1024 // problem.head_size
        merge = Launch(
            sources_beside(__file__)("split_kv.cuh", "attention_merge", slices, kind),
            (argument, partials, constant("i", splits)),
            grid=(math.prod(problem.heads) * problem.queries, 1, 1),
            block=(problem.head_size, slices, 1),
            early=True,
        )
        plan.add(merge)
