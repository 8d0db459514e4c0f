"""The BANG C variants of softmax and its gradient, best first."""

from functools import partial
from pathlib import Path

from opkiln.backends.bang import pointwise
from opkiln.backends.bang.steps import SPACE, BangSteps, Tiles, variant
from opkiln.backends.indexing import Axis, ceil_div
from opkiln.backends.rows import Rows
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Buffer, struct
from opkiln.dispatch import register
from opkiln.ops.softmax import SOFTMAX, SOFTMAX_GRAD

_source = sources_beside(__file__)
_SHORTEST_SLICE = 2048  # of a row, for which one more core pays for the barrier
_SUMMARY_FLOATS = 2


def _tiles(steps: BangSteps, columns: int, rows_in_tile: int = 1) -> Tiles:
    rows = Rows.of(steps.call)
    views = [steps.view(slot) for slot in rows.slots]
    return Tiles.of((Axis(rows.length, rows.steps), *rows.space.axes), views, columns, rows_in_tile)


def _summary(call: Call) -> str:
    return "Backward" if call.op.is_gradient else "Forward"


def _simple_tile(steps: BangSteps) -> int:
    """Return the floats in a tile, when each tensor has one buffer."""
    return steps.tile(len(steps.call.tensors))


def _row_fits(call: Call) -> str | None:
    most = _simple_tile(BangSteps(call)) - 16
    return None if Rows.of(call).length <= most else f"rows of at most {most} elements"


def _row_per_task(name: str, steps: BangSteps) -> None:
    tile, summary = _simple_tile(steps), _summary(steps.call)
    tiles = _tiles(steps, tile - 16)
    if name == "minimal":
        kernel = "softmax_minimal_grad" if steps.call.op.is_gradient else "softmax_minimal"
        source = _source(f"{name}.mlu", kernel, tile)
    elif name == "three_pass":
        source = _source(f"{name}.mlu", "softmax_three_pass", tile)
    else:
        source = _source(f"{name}.mlu", "softmax_online", tile, summary)
    steps.launch(source, tiles.encoded, tiles.down * tiles.batches)


def _tuned(steps: BangSteps) -> None:
    call, rows = steps.call, Rows.of(steps.call)
    capacity = pointwise.tile_for(steps, len(call.tensors))
    share = pointwise.share_of(steps, rows.length * rows.space.count, capacity)
    tiles = _tiles(steps, capacity, call.tuned.get("rows", share // rows.length))
    if tiles.across > 1:
        return _over_a_union(steps, rows)
    tiles = _tiles(steps, capacity, min(tiles.rows, capacity // rows.length))
    functor = "SoftmaxRowsGrad" if call.op.is_gradient else "SoftmaxRows"
    pointwise.launch_tiles(steps, Path(__file__).with_name("rows.mlu"), functor, struct(), tiles)


def _over_a_union(steps: BangSteps, rows: Rows) -> None:
    tile, count = steps.tile(3 * len(rows.tensors) + 0.01), rows.space.count
    # The narrowest Union that holds the row and fills the device. Union8 leaves four of twelve
    # clusters idle, so a row that it cannot hold either goes to Union4, if there are rows enough.
    union = 1
    while union < steps.widest_union and (
        4 * union * tile < rows.length
        or (8 * union * count <= steps.cores and rows.length >= 8 * union * _SHORTEST_SLICE)
    ):
        union *= 2
    union = min(union, 4) if 32 * tile < rows.length and count > 2 else union
    union = max(1, steps.call.tuned.get("union", union))
    cores = 4 * union
    tiles = _tiles(steps, ceil_div(rows.length, cores * ceil_div(rows.length, cores * tile)))
    summaries = steps.scratch(count * cores * _SUMMARY_FLOATS)
    source = _source("union.mlu", "softmax_union", tile, _summary(steps.call))
    steps.launch(source, struct(tiles.encoded, Buffer(summaries.slot)), count * cores, union)


_TUNED = variant("tuned", _tuned, space={**SPACE, "rows": (1, 4, 16, 64, 256)})
_ONLINE, _THREE_PASS = (variant(n, partial(_row_per_task, n)) for n in ("online", "three_pass"))
_MINIMAL = variant("minimal", partial(_row_per_task, "minimal"), _row_fits)

register(SOFTMAX, bang=[_TUNED, _ONLINE, _THREE_PASS, _MINIMAL])
register(SOFTMAX_GRAD, bang=[_TUNED, _ONLINE, _MINIMAL])
