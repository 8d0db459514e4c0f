"""The BANG C variant of attention and its gradients. This builds the struct in problem.mlu."""

import ctypes

import torch

from opkiln.backends.bang.steps import LONGEST_STEP, SPACE, BangSteps, Tiles, variant
from opkiln.backends.indexing import Axis, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Struct, constant, struct
from opkiln.dispatch import register
from opkiln.ops.attention import PLAIN
from opkiln.ops.attention.problem import NAMES, Problem

_BAND = 64  # queries or keys
_NAMES = NAMES[: NAMES.index("dmask") + 1]  # as in `Name`
_source = sources_beside(__file__)


def _encoded(steps: BangSteps, problem: Problem) -> Struct:
    groups, members = problem.spaces
    # q stands in for a tensor that the call does not have, and is never read in its place.
    views = [problem.views.get(name, problem.views["q"]) for name in _NAMES]
    matrix = (Axis(1, tuple(view.info.strides[dim] for view in views)) for dim in (-1, -2))
    heads = (
        Axis(size, tuple(strides[NAMES.index(name)] for name in _NAMES))
        for size, strides in (*members.axes, *groups.axes)
    )
    tiles = Tiles((*matrix, *heads), [steps.view(view.slot) for view in views], 1, 1)
    mask = problem.views.get("mask")
    masking = 0 if mask is None else 1 if mask.info.dtype == torch.bool else 2
    sizes = (problem.queries, problem.keys, *(problem.views[x].info.shape[-1] for x in "qv"))
    return struct(
        tiles.encoded,
        constant("q", members.count, 0 if problem.is_causal else problem.keys),
        constant("f", ctypes.c_float(problem.scale).value),
        constant("i", *sizes, masking, "stats" in problem.views),
    )


def _plan(steps: BangSteps) -> None:
    problem = Problem.of(steps.call)
    if "dout" not in problem.views:
        problem = problem.with_group_as_queries()
    groups, members = (space.count for space in problem.spaces)
    down, across = ceil_div(problem.queries, _BAND), ceil_div(problem.keys, _BAND)
    if dmask := problem.views.get("dmask"):
        per_query, per_key = dmask.info.strides[-2:]
        jobs = {"mask_grad": groups * (down if per_query else 1) * (across if per_key else 1)}
    elif "dq" in problem.views:
        jobs = {"query_grad": groups * members * down, "key_grads": groups * across}
    else:
        jobs = {"flash": groups * members * down}
    for kernel, count in jobs.items():
        if count and members:
            source = _source(
                f"flash{'' if kernel == 'flash' else '_grad'}.mlu", f"attention_{kernel}"
            )
            steps.launch(source, _encoded(steps, problem), count)
    if not members:  # No head uses these keys, or this mask.
        for name in {"dk", "dv", "dmask"} & set(problem.views):
            steps.zero(problem.views[name].slot)


def _steps_fit(call: Call) -> str | None:
    infos = (view.info for view in Problem.of(call).with_group_as_queries().views.values())
    longest = max(abs(step) * info.dtype.itemsize for info in infos for step in info.strides[-2:])
    return None if longest < LONGEST_STEP else "rows that are less than 2 GiB apart"


_FLASH = variant(
    "flash",
    _plan,
    _steps_fit,
    also=(torch.bool,),
    space={name: SPACE[name] for name in ("tasks", "union")},
)
register(*PLAIN, bang=[_FLASH])
