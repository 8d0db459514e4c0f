"""The Triton variant of attention and its gradients."""

import math
from typing import Any

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.triton.steps import (
    Plain,
    Pointer,
    TritonSteps,
    functions_beside,
    variant,
    walk,
)
from opkiln.dispatch import register
from opkiln.ops.attention import EXTENDED, PLAIN
from opkiln.ops.attention.problem import NAMES, Problem
from opkiln.ops.common.dropout import drop_threshold, keep_scale

_SPACE = {"queries": (32, 64, 128), "keys": (32, 64, 128), "warps": (4, 8), "stages": (1, 2, 3, 4)}


def _encoded(steps: TritonSteps, problem: Problem) -> dict[str, Any]:
    outer, inner = problem.spaces
    fields: dict[str, Any] = {}
    for name, view in problem.views.items():
        at, (row, column) = NAMES.index(name), view.info.strides[-2:]
        where = {"outer": walk(outer, at), "inner": walk(inner, at), "row": row, "column": column}
        fields[name] = {"data": steps.pointer(view.slot), **where}
        if name == "key_lengths":  # The view's strides count 32-bit words.
            fields[name] |= {"data": Pointer(view.slot, torch.int32), "WORDS": view.info.shape[-1]}
        elif "mask" not in name:
            width = view.info.shape[-1]
            fields[name] |= {"WIDTH": width, "PADDED": max(16, power_of_two_from(width))}
    if problem.dropout_p:
        fields["dropout"] = {
            "seed": steps.pointer(steps.call.slot("seed")),
            "outer": walk(outer, len(NAMES)),
            "inner": walk(inner, len(NAMES)),
            "threshold": Plain(drop_threshold(problem.dropout_p)),
            "scale": keep_scale(problem.dropout_p),
        }
    mask, (left, right) = problem.views.get("mask"), problem.band
    return fields | {
        "members": inner.count,
        "queries": Plain(problem.queries),
        "keys": Plain(problem.keys),
        "scale": float(problem.scale),
        "left": Plain(left),
        "right": Plain(right),
        "LEFT": problem.window[0] >= 0,
        "RIGHT": problem.is_causal or problem.window[1] >= 0,
        "LENGTHS": "key_lengths" in fields,
        "DROPS": "dropout" in fields,
        "RAW": problem.scales_late and not mask,
        "STATS": "stats" in fields,
        "MASK": "" if not mask else "bool" if mask.info.dtype == torch.bool else "bias",
    }


def _plan(steps: TritonSteps) -> None:
    is_gradient = steps.call.op.is_gradient
    problem = Problem.of(steps.call, steps if is_gradient else None)
    params = _encoded(steps, problem)
    heads, groups = math.prod(problem.heads), problem.spaces[0].count
    # Tiles shrink as rows grow, and on cards with less shared memory than sm_90.
    row_bytes = power_of_two_from(problem.head_size) * problem.dtype.itemsize
    room = 4 if steps.call.target.arch == 90 else 2
    streamed = max(16, min(64, room * 4096 // row_bytes // (1 + (problem.dtype.itemsize > 2))))
    kept = streamed if row_bytes > 256 * room else 2 * streamed

    def launch(name: str, programs: Any, queries: int, keys: int, stages: int, **more: Any) -> None:
        queries = min(steps.choice("queries", queries), max(16, power_of_two_from(problem.queries)))
        keys = steps.choice("keys", keys)
        warps = steps.choice("warps", 8 if max(queries, keys) >= 128 else 4)
        if count := programs(queries, keys):
            kernel, stages = functions_beside(__file__)(name), steps.choice("stages", stages)
            steps.launch(
                kernel, count, warps, stages, params=params | more, QUERIES=queries, KEYS=keys
            )

    def by_queries(queries: int, _: int) -> int:
        return heads * ceil_div(problem.queries, queries)

    if not is_gradient:
        is_plain = room == 4 and params["RAW"] and not problem.dropout_p
        return launch(
            "forward",
            by_queries,
            kept,
            kept if is_plain else streamed,
            2 + is_plain - (kept == streamed),
        )
    launch("preprocess", by_queries, streamed, streamed, 1)
    if dmask := problem.views.get("dmask"):
        sums = [stride == 0 for stride in dmask.info.strides[-2:]]
        rows, columns = (1 if s else n for s, n in zip(sums, dmask.info.shape[-2:], strict=True))
        more = {"mask_rows": rows, "mask_columns": columns}
        more |= {"SUMS_ROWS": sums[0], "SUMS_COLUMNS": sums[1]}
        tiles = lambda q, k: groups * ceil_div(rows, q) * ceil_div(columns, k)  # noqa: E731
        return launch("mask_gradient", tiles, streamed, streamed, 1, **more)
    launch("query_gradient", by_queries, kept, streamed, kept // streamed)
    launch(
        "key_gradients",
        lambda _, k: groups * ceil_div(problem.keys, k),
        streamed,
        kept,
        kept // streamed,
    )


_FLASH = variant(
    "flash", _plan, dtypes=(torch.float32, torch.float16, torch.bfloat16), space=_SPACE
)
register(*PLAIN, *EXTENDED, triton=[_FLASH])
