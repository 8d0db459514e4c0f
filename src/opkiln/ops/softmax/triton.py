"""The Triton variants of softmax and its gradient, best first."""

from typing import Any

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.rows import TRITON_SPACE, Rows
from opkiln.backends.triton.steps import TritonSteps, functions_beside, variant
from opkiln.core.call import Call
from opkiln.core.dtypes import widened
from opkiln.dispatch import register
from opkiln.ops.softmax import SOFTMAX, SOFTMAX_GRAD

_kernel = functions_beside(__file__)
_HELD_BYTES = 128 << 10  # half of an SM's registers
_SIDE_BY_SIDE = 16  # rows, the fewest that make a load worth its sectors


def _tensors(steps: TritonSteps, rows: Rows) -> dict[str, Any]:
    y, *inputs = (
        steps.tensor(s, rows.space, at, step=rows.steps[at]) for at, s in enumerate(rows.slots)
    )
    return {"y": y, "inputs": tuple(inputs)}


def _most_held(call: Call) -> int:
    return _HELD_BYTES // (len(call.inputs) * widened(call.inputs[0].dtype).itemsize)


def _fits(call: Call) -> str | None:
    most = _most_held(call)
    return None if Rows.of(call).length <= most else f"rows of at most {most} elements"


def _suits_block(call: Call) -> bool:
    rows = Rows.of(call)
    return not rows.lie_side_by_side or rows.length * _SIDE_BY_SIDE <= _most_held(call)


def _block(steps: TritonSteps) -> None:
    rows = Rows.of(steps.call)
    block = power_of_two_from(rows.length)
    wanted = max(
        steps.choice("block", 2048) // block, _SIDE_BY_SIDE if rows.lie_side_by_side else 1
    )
    together = max(
        1, min(wanted, _most_held(steps.call) // block, power_of_two_from(rows.space.count))
    )
    steps.launch(
        _kernel("block"),
        ceil_div(rows.space.count, together),
        steps.choice("warps", min(32, max(4, together * block // 512))),
        **_tensors(steps, rows),
        count=rows.space.count,
        length=rows.length,
        ROWS=together,
        BLOCK=block,
    )


def _online(steps: TritonSteps) -> None:
    rows = Rows.of(steps.call)
    tiling = rows.triton_tiling(steps.call, steps.choice("block", 8192))
    wide = widened(rows.tensors[0].dtype)
    summaries = (
        steps.scratch(2 * rows.space.count * tiling.padded_parts, wide) if tiling.parts > 1 else 0
    )
    for summarizes, finishes in (
        [(True, False), (False, True)] if tiling.parts > 1 else [(True, True)]
    ):
        steps.launch(
            _kernel("online"),
            (tiling.programs, tiling.parts),
            steps.choice("warps", 8),
            **_tensors(steps, rows),
            summaries=summaries,
            count=rows.space.count,
            length=rows.length,
            part=tiling.part,
            SUMMARIZES=summarizes,
            FINISHES=finishes,
            WIDE=wide,
            PARTS=tiling.padded_parts,
            ROWS=tiling.rows,
            BLOCK=tiling.block,
        )


_VARIANTS = [
    variant("block", _block, needs=_fits, suits=_suits_block, space=TRITON_SPACE),
    variant("online", _online, space=TRITON_SPACE),
]
register(SOFTMAX, SOFTMAX_GRAD, triton=_VARIANTS)
