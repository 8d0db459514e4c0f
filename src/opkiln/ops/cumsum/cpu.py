"""The CPU variants of a scan, best first."""

from opkiln.backends.indexing import INDEX64
from opkiln.backends.rows import Rows
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import NULL, Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.cumsum import CUMSUM, CUMSUM_GRAD
from opkiln.ops.cumsum.scan import encode

_source = sources_beside(__file__)
_STRIP = 512
# Pieces depend on the shape alone, so that the number of threads never changes a result.
_FEW_ROWS = 8
_ELEMENTS_PER_PIECE = 2**16


def _naive(call: Call) -> Work:
    kind, scan = encode(call, Rows.of(call), INDEX64)
    return Work((Launch(_source("simd.cpp", "scan_naive", kind), (scan,)),))


def _rows(plan: PlanBuilder) -> None:
    rows = Rows.of(plan.call)
    kind, scan = encode(plan.call, rows, INDEX64)
    pieces = max(1, rows.length // _ELEMENTS_PER_PIECE) if rows.space.count < _FEW_ROWS else 1
    totals = plan.reserve(rows.space.count * pieces * 8) if pieces > 1 else NULL
    plan.add(Launch(_source("simd.cpp", "scan_rows", kind), (scan, INDEX64(pieces), totals)))


def _columns(call: Call) -> Work:
    rows = Rows.of(call)
    kind, scan = encode(call, rows, INDEX64, rows.space.in_steps_of(_STRIP))
    breadth, across = rows.space.inner
    source = _source("simd.cpp", "scan_columns", _STRIP, kind)
    return Work((Launch(source, (scan, INDEX64(breadth, *across))),))


def _columns_suit(call: Call) -> bool:
    rows = Rows.of(call)
    return rows.lie_side_by_side and rows.space.inner.size >= 8


_VARIANTS = [
    Variant("columns", _columns, suits=_columns_suit),
    Variant("rows", PlanBuilder.planner(_rows)),
    Variant("naive", _naive),
]
register(CUMSUM, CUMSUM_GRAD, cpu=_VARIANTS)
