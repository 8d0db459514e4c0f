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


def needs(call: Call) -> str | None:
    problem = Problem.of(call).with_group_as_queries()
    if problem.queries > _MOST_QUERIES or problem.dropout_p:
        return f"no dropout, and up to {_MOST_QUERIES} queries for each head of k"
    if problem.head_size > 128 or not problem.is_aligned:
        return "head sizes up to 128, in rows that start and end on 16 bytes"
    return flash.needs_tensor_cores(call)


def plan(plan: PlanBuilder) -> None:
    problem, sms = Problem.of(plan.call).with_group_as_queries(), plan.call.target.processors
    heads, keys = math.prod(problem.heads), problem.keys_seen
    step = plan.choice("step", 32 if problem.head_size <= 64 else 16)
    most_warps = 16 if problem.head_size <= 64 and step * problem.head_size <= 1024 else 8
    warps = min(plan.choice("warps", 8), most_warps, power_of_two_from(ceil_div(keys, step)))
    splits = min(sms // heads, keys // (2 * warps * step))
    kind, argument = problem.encode()

    def launch(splits: int, *arguments: Argument) -> Launch:
        source = sources_beside(__file__)("sliced.cu", "attention_sliced", step, most_warps, kind)
        grid, block = (heads, splits, 1), (warps * _WARP, 1, 1)
        return Launch(source, (argument, *arguments), grid, block, early=True)

    splits = min(plan.choice("splits", splits), split_kv.most_splits(problem))
    split_kv.add(plan, problem, splits, step, launch)
