"""The launch of sliced.cu: how many warps and blocks share the keys of a head."""

import math

from opkiln.backends.cuda.limits import WARP, largest_cluster
from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import NULL, Argument, Launch, constant
from opkiln.ops.attention.cuda import flash, split_kv
from opkiln.ops.attention.problem import Problem

SPACE = {
    "step": (16, 32),
    "warps": (1, 2, 4, 8, 16),
    "splits": (1, 2, 4, 8, 16, 32),
    "cluster": (1, 2, 4, 8),
}
_MOST_QUERIES = 8
_FEW_KEYS = 448
# Past these sizes of K and V, bandwidth matters as much as latency, and then more.
_MANY_BYTES, _STREAMING_BYTES = 6_000_000, 18_000_000


def needs(call: Call) -> str | None:
    problem = Problem.of(call).with_group_as_queries()
    if problem.queries > _MOST_QUERIES or problem.dropout_p:
        return f"no dropout, and up to {_MOST_QUERIES} queries for each head of k"
    if not problem.is_aligned:
        return "rows that start and end on 16 bytes"
    if call.tuned.get("cluster", 1) > (most := _most_together(call, problem)):
        return f"a cluster of at most {most}"
    return flash.needs_tensor_cores(call)


def _most_together(call: Call, problem: Problem) -> int:
    """A wider head leaves no shared memory for the other blocks' results."""
    return min(8, largest_cluster(call.target)) if problem.head_size <= 128 else 1


def _bytes_read(problem: Problem) -> int:
    return 4 * math.prod(problem.heads) * problem.keys_seen * problem.widest


def suits(call: Call) -> bool:
    """`decode` streams rows of whole cache lines better, through shared memory.

    It also sums each score in the gradient's order, without which a large score would lose its P.
    """
    if call.has("stats"):
        return False
    problem = Problem.of(call).with_group_as_queries()
    return problem.widest % 32 != 0 or _bytes_read(problem) <= _STREAMING_BYTES


def plan(plan: PlanBuilder) -> None:
    problem, sms = Problem.of(plan.call).with_group_as_queries(), plan.call.target.processors
    heads, keys = math.prod(problem.heads), problem.keys_seen
    step, is_large = plan.choice("step", 16), _bytes_read(problem) > _MANY_BYTES
    is_short = keys <= (_FEW_KEYS // 2 if problem.head_size > 128 else _FEW_KEYS)
    most_warps = 16 if problem.head_size <= 64 and step * problem.head_size <= 1024 else 8
    most_warps = 4 if problem.head_size > 128 else most_warps  # Their sums must fit in 48 KB.
    # Merging costs more with each split, so a few heads get fewer blocks, of more warps.
    most = _most_together(plan.call, problem)
    has_few_heads = 9 * heads < sms
    is_crowded = is_large and not has_few_heads
    warps = min(
        plan.choice("warps", 4 if heads > 2 * sms or (is_crowded and not is_short) else 8),
        most_warps,
        power_of_two_from(ceil_div(keys, step)),
    )
    splits = min((3 if is_crowded else 1) * sms // heads, keys // (warps * step))
    # A launch that merges the splits takes as long as a few steps, and a cluster's merge as one.
    is_together = (splits < 2 * most or not has_few_heads) and not (is_short and 2 * heads > sms)
    cluster = next(n for n in (8, 4, 2, 1) if n == 1 or (is_together and n <= min(splits, most)))
    cluster = plan.choice("cluster", 1 if "splits" in plan.call.tuned else cluster)
    kind, argument = problem.encode()

    def launch(splits: int, *arguments: Argument) -> Launch:
        parameters = (step, most_warps, cluster, kind)
        source = sources_beside(__file__)("sliced.cu", "attention_sliced", *parameters)
        grid, block = (heads * cluster, splits, 1), (warps * WARP, 1, 1)
        return Launch(source, (argument, *arguments), grid, block, cluster=cluster, early=True)

    if cluster > 1:
        plan.add(launch(1, NULL, constant("i", ceil_div(keys, cluster * step) * step)))
    else:
        splits = min(
            plan.choice("splits", 1 if is_short else splits), split_kv.most_splits(problem)
        )
        split_kv.add(plan, problem, splits, step, launch)
