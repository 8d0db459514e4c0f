"""The launches of hopper.cu and of its two gradients."""

import math
from typing import NamedTuple

from opkiln.backends.cuda.limits import most_shared_bytes
from opkiln.backends.cuda.tensor_maps import tensor_map, tma_tensor
from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct, Work, constant
from opkiln.ops.attention.cuda.preprocess import preprocess
from opkiln.ops.attention.problem import Problem

_source = sources_beside(__file__)
_GROUP_ROWS, _GROUP_THREADS, _BOX_COLUMNS = 64, 128, 64
_MANY_KEYS = 4096  # From here on, the waste of a larger tile at the ends hardly counts.
_DQ_SUMS_BYTES = 4 * 2 * 64 * 64  # as in hopper_grad.cuh
_STAGES = 2
_SMALL_BYTES = 3072  # for mbarriers, statistics and biases
_CACHED_BYTES = 24 << 20  # what heads that run together may ask of the L2 cache


class Tiling(NamedTuple):
    groups: int  # consumer warpgroups, of 64 queries each
    step: int  # keys at a time


# What fits in the registers and in shared memory, by head size.
TILINGS = {
    64: (Tiling(2, 128), Tiling(2, 176), Tiling(3, 128), Tiling(4, 64)),
    128: (Tiling(2, 128), Tiling(2, 176)),
    192: (Tiling(2, 96),),
    256: (Tiling(2, 64),),
}
SPACE = {"groups": (2, 3, 4), "step": (64, 96, 128, 176)}


def head_size(problem: Problem) -> int:
    return ceil_div(problem.head_size, _BOX_COLUMNS) * _BOX_COLUMNS


def _tiling(call: Call, problem: Problem) -> Tiling:
    """A larger tile is quicker, unless too much of it lies past an end or the causal diagonal."""

    def padded(groups: int) -> int:
        return ceil_div(problem.queries, _GROUP_ROWS * groups) * groups

    def suits(groups: int) -> bool:
        tiles = math.prod(problem.heads) * ceil_div(problem.queries, _GROUP_ROWS * (groups - 1))
        return tiles > call.target.processors and padded(groups) < 1.2 * padded(2)

    head, is_long = head_size(problem), not problem.is_causal or problem.keys_seen >= _MANY_KEYS
    tiling = TILINGS[head][0]
    if head == 64:  # It has twice the exponentials for each product, which takes more groups.
        if is_long and suits(3):
            tiling = Tiling(3, 128)
        elif problem.scoring == "Raw" and suits(4):
            tiling = Tiling(4, 64)
    elif head == 128 and problem.scoring == "Raw" and problem.keys_seen >= _MANY_KEYS:
        tiling = Tiling(2, 176)
    return tiling._replace(**call.tuned)


def needs(call: Call) -> str | None:
    problem = Problem.of(call)
    if not (problem.queries and problem.keys):
        return "at least one query and one key"
    if problem.scoring == "FullMask":
        return "a mask that is the same for every query"
    if not problem.is_aligned:
        return "rows that start and end on 16 bytes"
    for view in filter(None, map(problem.views.get, ("q", "k", "v", "dout"))):
        recipe, _ = tensor_map(view.slot, view.info)
        if 0 in recipe.byte_strides or recipe.sizes[2] >= 2**31:
            return "rows that are not broadcast, in under 32 GiB"
    if _tiling(call, problem) not in (fitting := TILINGS[head_size(problem)]):
        return f"one of these groups and steps at this head size: {list(map(tuple, fitting))}"
    return None


def needs_backward(call: Call) -> str | None:
    return "deterministic algorithms to be off" if call.option("deterministic") else needs(call)


def _tma_tensors(problem: Problem, **rows: int) -> list[Struct]:
    """Describe the named tensors to TMA, each in boxes of so many rows."""
    views = ((problem.views[name], count) for name, count in rows.items())
    return [tma_tensor(view.slot, view.info, INDEX64, rows=count) for view, count in views]


def forward(call: Call) -> Work:
    problem, processors = Problem.of(call), call.target.processors
    (groups, step), head = _tiling(call, problem), head_size(problem)
    height, heads = groups * _GROUP_ROWS, math.prod(problem.heads)
    tiles = ceil_div(problem.queries, height)
    paired = problem.is_causal and heads * tiles > processors
    kind, argument = problem.encode(problem.scoring, head)
    of_q = 2 * height * head
    others = 2 * (2 * _STAGES * step * head + height * _BOX_COLUMNS) + _SMALL_BYTES
    query_stages = min(2, (most_shared_bytes(call.target) - others) // of_q)
    shared_bytes = query_stages * of_q + others
    parameters = (shared_bytes, groups, step, _STAGES, query_stages, kind)
    launch = Launch(
        _source("hopper.cu", "attention_hopper", *parameters),
        (*_tma_tensors(problem, q=height, k=step, v=step), argument, constant("I", paired)),
        grid=(min(heads * ceil_div(tiles, 1 + paired), processors), 1, 1),
        block=((groups + 1) * _GROUP_THREADS, 1, 1),
        shared_bytes=shared_bytes,
    )
    return Work((launch,))


def backward(plan: PlanBuilder) -> None:
    problem = Problem.of(plan.call, plan)
    head, kv_heads = head_size(problem), problem.spaces[0].count
    is_wide = head > 128
    own_keys, step = 64 if is_wide else 128, 128 if head == 64 else 64
    tiles = math.prod(problem.heads) * ceil_div(problem.queries, step) * ceil_div(head, 128)
    dq_bytes = tiles * _DQ_SUMS_BYTES
    dq_sums = plan.reserve(dq_bytes)
    # Q and dO together take as much of the cache as the sums of dQ do.
    heads_together = min(max(_CACHED_BYTES * kv_heads // (2 * dq_bytes), 1), kv_heads)
    kind, argument = problem.encode(problem.scoring, head)
    tensors = _tma_tensors(problem, q=step, k=own_keys, v=own_keys, dout=step)
    inputs = 4 * (own_keys + _STAGES * step) * head
    # Heads over 128 hold dS in 16 bits and P in float32. Other heads hold two alternating buffers
    # of dS, and one DqSums.
    between = (2 + 4) * own_keys * step if is_wide else 4 * own_keys * step + _DQ_SUMS_BYTES
    shared_bytes = inputs + between + 2 * _SMALL_BYTES
    name = "hopper_wide_grad" if is_wide else "hopper_grad"
    gradients = Launch(
        _source(f"{name}.cu", f"attention_{name}", shared_bytes, _STAGES, kind),
        (*tensors, argument, dq_sums, constant("I", heads_together)),
        grid=(kv_heads * ceil_div(problem.keys, own_keys), 1, 1),
        block=(3 * _GROUP_THREADS, 1, 1),
        shared_bytes=shared_bytes,
    )
    rounding = Launch(
        _source("hopper_grad.cuh", "attention_round_dq", kind),
        (argument, dq_sums),
        grid=(tiles, 1, 1),
        block=(2 * _GROUP_THREADS, 1, 1),
    )
    plan.zero(dq_sums.slot)
    plan.add(preprocess(problem), gradients, rounding)
