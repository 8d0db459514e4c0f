"""The launches of hopper.cu and of its two gradients."""

import math
from typing import NamedTuple

from opkiln.backends.cuda.limits import most_shared_bytes
from opkiln.backends.cuda.tensor_maps import SLAB_COLUMNS, tensor_map
from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.plan import Fill, Launch, Struct, Work, constant, struct
from opkiln.core.registry import Call
from opkiln.ops.attention.problem import Problem, source

_GROUP_ROWS, _GROUP_THREADS = 64, 128
_QUERY_GRADIENT_BYTES = 4 * 2 * 64 * 64  # as in hopper_grad.cuh
_STAGES = 2
_SMALL_BYTES = 3072  # barriers, notes and biases
_CACHED_BYTES = 24 << 20  # what heads that run together may ask of the L2 cache


class Tiling(NamedTuple):
    groups: int  # of 64 queries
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
    return ceil_div(problem.head_size, SLAB_COLUMNS) * SLAB_COLUMNS


def _tiling(call: Call, problem: Problem) -> Tiling:
    """A larger tile is quicker, unless too much of it lies past an end or the causal diagonal."""

    def padded(groups: int) -> int:
        return ceil_div(problem.queries, _GROUP_ROWS * groups) * groups

    def suits(groups: int) -> bool:
        tiles = math.prod(problem.heads) * ceil_div(problem.queries, _GROUP_ROWS * (groups - 1))
        return tiles > call.target.processors and padded(groups) < 1.2 * padded(2)

    head, is_long = head_size(problem), not problem.is_causal or problem.keys_seen >= 4096
    tiling = TILINGS[head][0]
    if head == 64:  # twice the exponentials for each product want more groups
        if is_long and suits(3):
            tiling = Tiling(3, 128)
        elif problem.scoring == "Raw" and suits(4):
            tiling = Tiling(4, 64)
    elif head == 128 and problem.scoring == "Raw" and problem.keys_seen >= 4096:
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
    for view in filter(None, map(problem.views.get, ("q", "k", "v", "grad"))):
        recipe, _ = tensor_map(view.slot, view.info)
        if 0 in recipe.byte_strides or recipe.sizes[2] >= 2**31:
            return "rows that are not broadcast, in under 32 GiB"
    if _tiling(call, problem) not in (fitting := TILINGS[head_size(problem)]):
        return f"one of these groups and steps at this head size: {list(map(tuple, fitting))}"
    return None


def needs_backward(call: Call) -> str | None:
    return "deterministic algorithms to be off" if call.options[3] else needs(call)


def _mapped(problem: Problem, **rows: int) -> list[Struct]:
    """As `Mapped` in warpgroups.cuh."""
    views = ((problem.views[name], count) for name, count in rows.items())
    maps = (tensor_map(view.slot, view.info, rows=count) for view, count in views)
    return [struct(recipe, INDEX64.divisor(unit)) for recipe, unit in maps]


def forward(call: Call) -> Work:
    problem, processors = Problem.of(call), call.target.processors
    (groups, step), head = _tiling(call, problem), head_size(problem)
    height, heads = groups * _GROUP_ROWS, math.prod(problem.heads)
    tiles = ceil_div(problem.queries, height)
    paired = problem.is_causal and heads * tiles > processors
    kind, argument = problem.encode(problem.scoring, head)
    of_q = 2 * height * head
    others = 2 * (2 * _STAGES * step * head + height * SLAB_COLUMNS) + _SMALL_BYTES
    query_stages = min(2, (most_shared_bytes(call.target.arch) - others) // of_q)
    launch = Launch(
        source("hopper.cu", "attention_hopper", groups, step, _STAGES, query_stages, kind),
        (*_mapped(problem, q=height, k=step, v=step), argument, constant("I", paired)),
        grid=(min(heads * ceil_div(tiles, 1 + paired), processors), 1, 1),
        block=((groups + 1) * _GROUP_THREADS, 1, 1),
        shared_bytes=query_stages * of_q + others,
    )
    return Work((launch,))


def backward(call: Call) -> Work:
    problem = Problem.of(call)
    head, sets, sums = head_size(problem), problem.spaces[0].count, call.scratch(1)
    is_wide = head > 128
    own_keys, step = 64 if is_wide else 128, 128 if head == 64 else 64
    parts = math.prod(problem.heads) * ceil_div(problem.queries, step) * ceil_div(head, 128)
    sums_bytes = parts * _QUERY_GRADIENT_BYTES
    # q and grad together take as much room as the sums.
    together = min(max(_CACHED_BYTES * sets // (2 * sums_bytes), 1), sets)
    kind, argument = problem.encode(problem.scoring, head)
    maps = _mapped(problem, q=step, k=own_keys, v=own_keys, grad=step)
    operands = 4 * (own_keys + _STAGES * step) * head
    # Slopes and weights, or two turns of slopes and dq.
    passed_on = (
        (2 + 4) * own_keys * step if is_wide else 4 * own_keys * step + _QUERY_GRADIENT_BYTES
    )
    name = "hopper_wide_grad" if is_wide else "hopper_grad"
    gradients = Launch(
        source(f"{name}.cu", f"attention_{name}", _STAGES, kind),
        (*maps, argument, sums, constant("I", together)),
        grid=(sets * ceil_div(problem.keys, own_keys), 1, 1),
        block=(3 * _GROUP_THREADS, 1, 1),
        shared_bytes=operands + passed_on + 2 * _SMALL_BYTES,
    )
    rounding = Launch(
        source("hopper_grad.cuh", "attention_round_dq", kind),
        (argument, sums),
        grid=(parts, 1, 1),
        block=(2 * _GROUP_THREADS, 1, 1),
    )
    work = (Fill(sums.slot, sums_bytes), problem.noting(), gradients, rounding)
    return Work(work, (problem.notes_bytes, sums_bytes))
