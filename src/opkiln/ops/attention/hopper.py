"""The launches of hopper.cu and hopper_grad.cu."""

import math
from typing import NamedTuple

from opkiln.backends.cuda.tensor_maps import SLAB_COLUMNS, tensor_map
from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.plan import Fill, Launch, Struct, Work, constant, struct
from opkiln.core.registry import Call
from opkiln.ops.attention.problem import Problem, source

_GROUP_ROWS, _GROUP_THREADS = 64, 128
_OWN_KEYS, _DQ_OF_STEP = 128, 2 * 64 * 64  # as in hopper_grad.cu
_STAGES = 2
_SMALL_BYTES = 3072  # barriers, notes and biases
_CACHED_BYTES = 24 << 20  # what heads that run together may ask of the L2 cache


class Tiling(NamedTuple):
    groups: int  # of 64 queries
    step: int  # keys at a time


SPACE = {"groups": (2, 3), "step": (128, 176)}


def head_size(problem: Problem) -> int:
    return ceil_div(problem.head_size, SLAB_COLUMNS) * SLAB_COLUMNS


def _tiling(call: Call, problem: Problem) -> Tiling:
    """A larger tile is quicker, unless too much of it lies past an end or the causal diagonal."""

    def waste(length: int, tile: int) -> float:
        return ceil_div(length, tile) * tile / (ceil_div(length, 128) * 128)

    tiling, processors = Tiling(2, 128), call.target.processors
    if not problem.is_causal or problem.keys_seen >= 4096:
        if head_size(problem) == 64:  # twice the exponentials for each product want a third group
            fills = math.prod(problem.heads) * ceil_div(problem.queries, 128) > processors
            tiling = Tiling(3 if fills and waste(problem.queries, 192) < 1.2 else 2, 128)
        elif problem.scoring == "Raw" and waste(problem.keys, 176) < 1.05:
            tiling = Tiling(2, 176)
    return tiling._replace(**call.tuned)


def needs(call: Call) -> str | None:
    problem = Problem.of(call)
    if problem.head_size > 128 or not (problem.queries and problem.keys):
        return "head sizes up to 128, and at least one query and one key"
    if problem.scoring == "FullMask":
        return "a mask that is the same for every query"
    if not problem.is_aligned:
        return "rows that start and end on 16 bytes"
    for view in filter(None, map(problem.views.get, ("q", "k", "v", "grad"))):
        recipe, _ = tensor_map(view.slot, view.info)
        if 0 in recipe.byte_strides or recipe.sizes[2] >= 2**31:
            return "rows that are not broadcast, in under 32 GiB"
    groups, step = _tiling(call, problem)
    if groups == 3 and (head_size(problem), step) != (64, 128):
        return "a head size up to 64 and a step of 128 for three groups"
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
    elements = (height + 2 * _STAGES * step) * head + height * SLAB_COLUMNS
    launch = Launch(
        source("hopper.cu", "attention_hopper", groups, step, _STAGES, kind),
        (*_mapped(problem, q=height, k=step, v=step), argument, constant("I", paired)),
        grid=(min(heads * ceil_div(tiles, 1 + paired), processors), 1, 1),
        block=((groups + 1) * _GROUP_THREADS, 1, 1),
        shared_bytes=2 * elements + _SMALL_BYTES,
    )
    return Work((launch,))


def backward(call: Call) -> Work:
    problem = Problem.of(call)
    head, sets, sums = head_size(problem), problem.spaces[0].count, call.scratch(1)
    step = _DQ_OF_STEP // head
    steps = math.prod(problem.heads) * ceil_div(problem.queries, step)
    sums_bytes = 4 * _DQ_OF_STEP * steps
    # q and grad together take as much room as the sums.
    together = min(max(_CACHED_BYTES * sets // (2 * sums_bytes), 1), sets)
    kind, argument = problem.encode(problem.scoring, head)
    maps = _mapped(problem, q=step, k=_OWN_KEYS, v=_OWN_KEYS, grad=step)
    elements = 2 * (_OWN_KEYS + _STAGES * step) * head + 2 * _OWN_KEYS * step
    gradients = Launch(
        source("hopper_grad.cu", "attention_hopper_grad", _STAGES, kind),
        (*maps, argument, sums, constant("I", together)),
        grid=(sets * ceil_div(problem.keys, _OWN_KEYS), 1, 1),
        block=(3 * _GROUP_THREADS, 1, 1),
        shared_bytes=2 * elements + 4 * _DQ_OF_STEP + 2 * _SMALL_BYTES,
    )
    rounding = Launch(
        source("hopper_grad.cu", "attention_round_dq", kind),
        (argument, sums),
        grid=(steps, 1, 1),
        block=(2 * _GROUP_THREADS, 1, 1),
    )
    work = (Fill(sums.slot, sums_bytes), problem.noting(), gradients, rounding)
    return Work(work, (problem.notes_bytes, sums_bytes))
