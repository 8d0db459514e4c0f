"""The Triton variant of a reduction."""

import math
from collections.abc import Sequence

import torch

from opkiln.backends.indexing import Axis, Space, ceil_div, power_of_two_from
from opkiln.backends.triton.steps import Pointer, TritonSteps, functions_beside, variant, walk
from opkiln.core.dtypes import widened
from opkiln.dispatch import register
from opkiln.ops.reduce import REDUCTIONS
from opkiln.ops.reduce.reduction import Reduction, slots_of

_kernel = functions_beside(__file__)
SPACE = {"block": (256, 1024, 2048, 4096, 8192), "warps": (4, 8, 16), "waves": (2, 4, 8, 16)}
_ACROSS = 128  # results in a tile, where they lie side by side


def reduce(
    steps: TritonSteps,
    combiner: str,
    slots: Sequence[int],
    kept: Space,
    terms: Space,
    start: int = 0,
) -> None:
    """`slots` are y, x and perhaps the peaks. `kept` has their strides, and `terms` x's."""
    if steps.call.inputs[0].dtype.is_complex:  # the two parts are two results
        kept, terms = (
            Space(tuple(Axis(size, tuple(2 * s for s in strides)) for size, strides in space.axes))
            for space in (kept, terms)
        )
        kept, start = Space((Axis(2, (1,) * len(kept.inner.strides)), *kept.axes)), 2 * start
    _launch(steps, combiner, [steps.pointer(slot) for slot in slots], kept, terms, start)


def _launch(
    steps: TritonSteps,
    combiner: str,
    data: Sequence[Pointer],
    kept: Space,
    terms: Space,
    start: int,
    may_split: bool = True,
) -> None:
    # Terms that each lie in a sector of their own go best with one to a thread.
    is_scattered = min(kept.inner.strides[1] or math.inf, terms.inner.strides[0]) >= 8
    block, length = steps.choice("block", 256 if is_scattered else 1024), terms.count
    side_by_side = 0 < kept.inner.strides[1] < terms.inner.strides[0]
    across = min(power_of_two_from(kept.count), _ACROSS) if side_by_side else 1
    along = min(power_of_two_from(length), block // across)
    across = min(power_of_two_from(kept.count), block // along)
    programs = ceil_div(kept.count, across)
    wanted = steps.choice("waves", 8) * steps.call.target.processors // programs
    part = (
        ceil_div(max(length, 1), along * max(1, min(wanted * may_split, length // (8 * along))))
        * along
    )
    parts = max(1, ceil_div(length, part))
    wide = torch.uint8 if data[0].dtype == torch.bool else widened(data[0].dtype)
    lowest = -math.inf if wide.is_floating_point else torch.iinfo(wide).min
    dense = Space((Axis(kept.count, (1,)),))
    y = steps.scratch(parts * kept.count, wide) if parts > 1 else data[0]
    steps.launch(
        _kernel("reduce"),
        (programs, parts),
        steps.choice("warps", 8),
        y=steps.tensor(y, dense if parts > 1 else kept, part=kept.count * (parts > 1)),
        x=steps.tensor(data[1], kept, 1, start=start),
        peaks=steps.tensor(data[2], kept, 2) if combiner == "Ties" else (),
        terms=walk(terms),
        count=kept.count,
        length=length,
        part=part,
        COMBINER=combiner,
        WIDE=wide,
        START=lowest if combiner == "Max" else 0,
        RESULTS=across,
        TERMS=along,
    )
    if parts > 1:
        axes, count = [], 1
        for size, strides in kept.axes:
            axes.append(Axis(size, (strides[0], count)))
            count *= size
        spaces = Space(tuple(axes)), Space((Axis(parts, (count,)),))
        _launch(steps, "Max" if combiner == "Max" else "Sum", (data[0], y), *spaces, 0, False)


def _plan(steps: TritonSteps) -> None:
    r = Reduction.of(steps.call)
    reduce(steps, r.combiner, slots_of(steps.call), r.kept, r.reduced)


register(*REDUCTIONS, triton=[variant("tiled", _plan, space=SPACE)])
