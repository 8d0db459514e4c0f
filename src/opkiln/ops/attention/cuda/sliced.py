"""The launch of sliced.cu: how many warps and blocks share the keys of a head."""

import math

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Argument, Launch
from opkiln.ops.attention.cuda import flash, split_kv
from opkiln.ops.attention.problem import Problem

SPACE = {"step": (16, 32), "warps": (1, 2, 4, 8, 16), "splits": (1, 2, 4, 8, 16, 32)}
_MOST_QUERIES, _WARP = 8, 32
_FEW_KEYS, _STREAMING_BYTES = 448, 12_000_000


def needs(call: Call) -> str | None:
    problem = Problem.of(call).with_group_as_queries()
    if problem.queries > _MOST_QUERIES or problem.dropout_p:
        return f"no dropout, and up to {_MOST_QUERIES} queries for each head of k"
    if not problem.is_aligned:
        return "rows that start and end on 16 bytes"
    return flash.needs_tensor_cores(call)


def _streams(problem: Problem) -> bool:
    """Tell whether K and V are so large that bandwidth matters more than latency."""
    return 4 * math.prod(problem.heads) * problem.keys_seen * problem.widest > _STREAMING_BYTES


def suits(call: Call) -> bool:
    """`decode` streams rows of whole cache lines better, through shared memory."""
    problem = Problem.of(call).with_group_as_queries()
    return problem.widest % 32 != 0 or not _streams(problem)


def plan(plan: PlanBuilder) -> None:
    problem, sms = Problem.of(plan.call).with_group_as_queries(), plan.call.target.processors
    heads, keys = math.prod(problem.heads), problem.keys_seen
    step, is_crowded = plan.choice("step", 16), heads > sms or _streams(problem)
    most_warps = 16 if problem.head_size <= 64 and step * problem.head_size <= 1024 else 8
    most_warps = 4 if problem.head_size > 128 else most_warps  # Their sums must fit in 48 KB.
    warps = min(
        plan.choice("warps", 4 if is_crowded else 8),
        most_warps,
        power_of_two_from(ceil_div(keys, step)),
    )
    # Merging the splits is a launch of its own, which takes as long as a few steps.
    few_keys = _FEW_KEYS // 2 if problem.head_size > 128 else _FEW_KEYS
    blocks = 3 * sms if is_crowded else 2 * sms + heads // 2
    splits = min(blocks // heads, keys // (warps * step)) if keys > few_keys else 1
    kind, argument = problem.encode()

    def launch(splits: int, *arguments: Argument) -> Launch:
        source = sources_beside(__file__)("sliced.cu", "attention_sliced", step, most_warps, kind)
        grid, block = (heads, splits, 1), (warps * _WARP, 1, 1)
        return Launch(source, (argument, *arguments), grid, block, early=True)

    splits = min(plan.choice("splits", splits), split_kv.most_splits(problem))
    split_kv.add(plan, problem, splits, step, launch)
