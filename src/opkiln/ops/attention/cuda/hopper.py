"""The launch of hopper.cu, and what its gradients need as well."""

import math
from typing import NamedTuple

import torch

from opkiln.backends.cuda.limits import WARPGROUP, most_shared_bytes
from opkiln.backends.cuda.tensor_maps import tensor_map, tma_tensor
from opkiln.backends.indexing import INDEX64, ceil_div, typical_of
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct, constant
from opkiln.ops.attention.cuda import mask_tiles
from opkiln.ops.attention.problem import Problem

GROUP_ROWS, _BOX_COLUMNS = 64, 64
# What starting a tile and starting a step cost, as a number of keys.
_TILE_COST, _STEP_COST = 75, 28
# A third warpgroup hides more of the softmax, unless each step has a bias or dropout too.
_THIRD_GROUP, _THIRD_GROUP_WITH_BIAS = 0.8, 1.1
_SMALL_BYTES = 3072  # for mbarriers, and the descriptions of tiles
# Heads that run together may have this much of K and V. Q and O pass through the cache too.
_CACHED_BYTES = 16 << 20


class Tiling(NamedTuple):
    groups: int  # consumer warpgroups, of 64 queries each
    step: int  # keys at a time


# What fits in the registers, by head size. A mask may leave shared memory only for the later ones.
_SMALL = (Tiling(2, 128), Tiling(2, 176), Tiling(3, 128), Tiling(3, 96), Tiling(2, 64))
_MIDDLING = (Tiling(2, 128), Tiling(2, 176), Tiling(3, 96), Tiling(2, 64))
TILINGS = {
    **dict.fromkeys((32, 48, 64), _SMALL),
    **dict.fromkeys((80, 96), _MIDDLING),
    128: (Tiling(2, 128), Tiling(2, 176), Tiling(2, 96), Tiling(2, 64)),
    192: (Tiling(2, 96), Tiling(2, 64)),
    256: (Tiling(2, 64), Tiling(2, 48)),
}
SPACE = {"groups": (2, 3), "step": (48, 64, 96, 128, 176)}


def head_size(problem: Problem) -> int:
    """Return the size that the products run to."""
    return next(size for size in TILINGS if size >= problem.widest)


def padded_head(problem: Problem) -> int:
    """Return the size of a row in shared memory."""
    return ceil_div(head_size(problem), _BOX_COLUMNS) * _BOX_COLUMNS


def _shared_bytes(problem: Problem, tiling: Tiling, query_stages: int) -> int:
    height, head = tiling.groups * GROUP_ROWS, padded_head(problem)
    elements = (query_stages * height + 4 * tiling.step) * head + height * _BOX_COLUMNS
    masks = tiling.groups * mask_tiles.shared_bytes(problem, GROUP_ROWS, tiling.step)
    return ceil_div(2 * elements + masks + _SMALL_BYTES, 1024) * 1024


def _fitting(call: Call, problem: Problem) -> list[Tiling]:
    room = most_shared_bytes(call.target)
    return [each for each in TILINGS[head_size(problem)] if _shared_bytes(problem, each, 1) <= room]


def _tiling(call: Call, problem: Problem) -> Tiling:
    """Take the tiling under which the busiest SM ends soonest."""
    queries, keys, heads = map(
        typical_of, (problem.queries, problem.keys_seen, math.prod(problem.heads))
    )
    mask, sms = problem.views.get("mask"), call.target.processors
    has_bias = mask is not None and problem.masking == "Full" and mask.info.dtype != torch.bool
    third = 1 if problem.dropout_p else _THIRD_GROUP_WITH_BIAS if has_bias else _THIRD_GROUP

    def cost(tiling: Tiling) -> float:
        height, steps = tiling.groups * GROUP_ROWS, ceil_div(keys, tiling.step)
        tiles, step = heads * ceil_div(queries, height), tiling.step + _STEP_COST
        longest = _TILE_COST + steps * step
        if problem.sees_all_keys:
            total: float = ceil_div(tiles, sms) * longest
        else:
            shortest = _TILE_COST + ceil_div(min(keys, height), tiling.step) * step
            total = max(longest, tiles / sms * (longest + shortest) / 2)
        return total * tiling.groups * (third if tiling.groups == 3 else 1)

    return min(_fitting(call, problem), key=cost)._replace(**call.tuned)


def needs_for_tma(problem: Problem) -> str | None:
    if not (problem.queries and problem.keys):
        return "at least one query and one key"
    if not problem.is_aligned:
        return "rows that start and end on 16 bytes"
    for view in filter(None, map(problem.views.get, ("q", "k", "v", "dout"))):
        recipe, _ = tensor_map(view.slot, view.info)
        if 0 in recipe.byte_strides or recipe.sizes[2] >= 2**31:
            return "rows that are not broadcast, in under 32 GiB"
    return mask_tiles.needs(problem)


def needs(call: Call) -> str | None:
    problem = Problem.of(call)
    if not (fitting := _fitting(call, problem)):
        return "a mask of fewer bits, at this head size"
    if call.tuned and _tiling(call, problem) not in fitting:
        return f"one of these groups and steps at this head size: {list(map(tuple, fitting))}"
    return needs_for_tma(problem)


def tma_tensors(problem: Problem, **rows: int) -> list[Struct]:
    """Describe the named tensors to TMA, each in boxes of so many rows."""
    views = ((problem.views[name], count) for name, count in rows.items())
    return [tma_tensor(view.slot, view.info, INDEX64, rows=count) for view, count in views]


def _sections(problem: Problem, tiles: int, sms: int) -> int:
    """Sections are there to even out the work. Where it is even anyway, each head is one."""
    heads = math.prod(problem.heads)
    if problem.masking != "Full" and problem.sees_all_keys:
        return heads
    keys = min(problem.keys, sum(problem.band) + 1)  # Only a window's keys need stay in the cache.
    cached = max(1, _CACHED_BYTES // (4 * keys * problem.widest)) * problem.heads[-1]
    if heads <= 2 * cached:  # Then the cache's misses cost less than a second section does.
        return 1
    # If a section lasted only one round, the same blocks would get all of the longest tiles.
    return min(ceil_div(heads, cached), max(1, 5 * heads * tiles // (8 * sms)))


def forward(plan: PlanBuilder) -> None:
    problem, target = Problem.of(plan.call), plan.call.target
    groups, step = tiling = _tiling(plan.call, problem)
    height, heads = groups * GROUP_ROWS, math.prod(problem.heads)
    problem, tiles = (
        mask_tiles.summarized(plan, problem, height, step),
        ceil_div(problem.queries, height),
    )
    together = ceil_div(heads, _sections(problem, tiles, target.processors))

    query_stages = 2 if _shared_bytes(problem, tiling, 2) <= most_shared_bytes(target) else 1
    shared_bytes = _shared_bytes(problem, tiling, query_stages)
    kind, argument = problem.encode(head_size(problem))
    schedule = constant("I", heads, tiles, together, ceil_div(heads, together))
    parameters = (shared_bytes, groups, step, query_stages, kind)
    launch = Launch(
        sources_beside(__file__)("hopper.cu", "attention_hopper", *parameters),
        (*tma_tensors(problem, q=height, k=step, v=step), argument, schedule),
        grid=(min(heads * tiles, target.processors), 1, 1),
        block=((groups + 1) * WARPGROUP, 1, 1),
        shared_bytes=shared_bytes,
        early=True,
    )
    plan.add(launch)
