"""The CUDA variants of a scan, best first."""

from opkiln.backends.indexing import INDEX64, Index, ceil_div, power_of_two_from
from opkiln.backends.rows import Rows
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import NULL, Argument, Launch, constant
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.cumsum import CUMSUM, CUMSUM_GRAD
from opkiln.ops.cumsum.scan import encode

_source = sources_beside(__file__)
THREADS = 256
_NAIVE_THREADS = 256


def _value_bytes(rows: Rows) -> int:
    return widened(rows.tensors[0].dtype).itemsize


def _naive(plan: PlanBuilder) -> None:
    call = plan.call
    rows, block = Rows.of(call), (_NAIVE_THREADS, 1, 1)
    kind, argument = encode(call, rows, Index.covering(rows.tensors))
    tiles = ceil_div(rows.length, _NAIVE_THREADS)
    totals = plan.reserve(rows.space.count * tiles * _value_bytes(rows))
    first, last = (
        Launch(
            _source("naive.cu", "scan_naive_tiles", _NAIVE_THREADS, last_pass, kind),
            (argument, totals),
            (rows.space.count * tiles, 1, 1),
            block,
        )
        for last_pass in (False, True)
    )
    value = cpp_type(widened(rows.tensors[0].dtype))
    source = _source("naive.cu", "scan_naive_totals", _NAIVE_THREADS, value)
    middle = Launch(source, (totals, INDEX64(tiles)), (rows.space.count, 1, 1), block)
    plan.add(first, middle, last)


def _single_pass(plan: PlanBuilder) -> None:
    call = plan.call
    rows = Rows.of(call)
    width, ragged = rows.vectors_along()
    vectors = ceil_div(rows.length + (width - 1) * ragged, width)
    most = 8 if width * call.inputs[0].dtype.itemsize > 8 else 16  # up to 32 registers of input
    most = min(most, 12) if _value_bytes(rows) == 8 else most
    lanes = min(THREADS, power_of_two_from(ceil_div(vectors, most // 2)))
    lanes = max(lanes, min(8, power_of_two_from(vectors + 1) // 2))  # to cover whole sectors
    count = next(n for n in (1, 2, 3, 4, 6, 8, 12, 16) if n * lanes >= vectors or n == most)
    tiles = ceil_div(vectors, lanes * count)
    levels = ceil_div((tiles - 1).bit_length(), 5)
    posts = sum(tiles >> 5 * level for level in range(levels))
    kind, argument = encode(call, rows, Index.covering(rows.tensors))
    parameters = (THREADS, lanes, width, count, ragged, levels, kind)
    posted: Argument = NULL
    if levels:
        posted = plan.reserve(8 + rows.space.count * posts * 2 * _value_bytes(rows))
        plan.zero(posted.slot)
    launch = Launch(
        _source("single_pass.cu", "scan_single_pass", *parameters),
        (argument, posted, constant("I", tiles, posts)),
        grid=(ceil_div(rows.space.count, THREADS // lanes) * tiles, 1, 1),
        block=(THREADS, 1, 1),
    )
    plan.add(launch)


def _columns(plan: PlanBuilder) -> None:
    call = plan.call
    rows = Rows.of(call)
    tiling = rows.column_tiling(THREADS, 8, 2 * call.target.processors)
    kind, argument = encode(call, rows, Index.covering(rows.tensors), tiling.space)

    def launch(totals_only: bool, parts: Argument) -> Launch:
        parameters = (totals_only, THREADS, tiling.across, tiling.width, tiling.vectors_each, kind)
        source = _source("columns.cu", "scan_columns", *parameters)
        return Launch(source, (argument, parts), (tiling.blocks, tiling.parts, 1), (THREADS, 1, 1))

    if tiling.parts == 1:
        return plan.add(launch(False, NULL))
    totals = plan.reserve(tiling.partial_results * _value_bytes(rows))
    plan.add(launch(True, totals), launch(False, totals))


_VARIANTS = [
    Variant("columns", PlanBuilder.planner(_columns), suits=lambda c: Rows.of(c).lie_side_by_side),
    Variant("single_pass", PlanBuilder.planner(_single_pass)),
    Variant("naive", PlanBuilder.planner(_naive)),
]
register(CUMSUM, CUMSUM_GRAD, cuda=_VARIANTS)
