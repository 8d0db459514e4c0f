"""The CPU variants of softmax and its gradient, best first."""

import torch

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.backends.rows import Rows
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import NULL, Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.softmax import SOFTMAX, SOFTMAX_GRAD

_source = sources_beside(__file__)
_PIECE = 8192  # kPiece in simd.cpp
_SUMMARY_BYTES = 16
_STRIP = 512
_BATCH = 2048
_LONGEST_PIPELINED = 2**17
_TINY_ROW, _SHORT_ROW = 24, 256


def _naive(call: Call) -> Work:
    kind, rows = Rows.of(call).for_header(INDEX64)
    return Work((Launch(_source("naive.cpp", "softmax_naive", kind), (rows,)),))


def _simd(plan: PlanBuilder) -> None:
    rows = Rows.of(plan.call)
    kind, argument = rows.for_header(INDEX64)
    parts = rows.space.count * ceil_div(rows.length, _PIECE)
    summaries = plan.reserve(parts * _SUMMARY_BYTES) if rows.length > _PIECE else NULL
    plan.add(Launch(_source("simd.cpp", "softmax_simd", kind), (argument, summaries)))


def _columns(call: Call) -> Work:
    rows = Rows.of(call)
    kind, argument = rows.for_header(INDEX64, rows.space.in_steps_of(_STRIP))
    breadth, across = rows.space.inner
    source = _source("columns.cpp", "softmax_columns", _STRIP, kind)
    return Work((Launch(source, (argument, INDEX64(breadth), INDEX64(*across))),))


def _columns_suit(call: Call) -> bool:
    rows = Rows.of(call)
    return rows.space.inner.size >= 8 and (rows.lie_side_by_side or rows.length < _TINY_ROW)


def _short(call: Call) -> Work:
    rows = Rows.of(call)
    together = _BATCH // rows.length
    kind, argument = rows.for_header(INDEX64, rows.space.in_steps_of(together))
    source = _source("short.cpp", "softmax_short", _BATCH, kind)
    return Work((Launch(source, (argument, INDEX64(rows.space.inner.size, together))),))


def _short_needs(call: Call) -> str | None:
    rows = Rows.of(call)
    pairs = zip(rows.steps, rows.space.inner.strides, strict=True)
    are_dense = all(pair == (1, rows.length) for pair in pairs)
    if are_dense and rows.length <= _SHORT_ROW:
        return None
    return f"rows of at most {_SHORT_ROW} that follow one another in memory"


def _short_suits(call: Call) -> bool:
    longest = 40 if call.op.is_gradient else 95  # The gradient has less work to hide its copies.
    return 5 <= Rows.of(call).length <= longest


def _pipelined(call: Call) -> Work:
    kind, rows = Rows.of(call).for_header(INDEX64)
    return Work((Launch(_source("pipelined_grad.cpp", "softmax_grad_pipelined", kind), (rows,)),))


def _pipelined_suits(call: Call) -> bool:
    """Each thread needs some rows, and two of them must fit its cache."""
    rows = Rows.of(call)
    return 16 <= rows.length <= _LONGEST_PIPELINED and rows.space.count * _PIECE >= 4 * rows.length


_VARIANTS = (
    Variant("short", _short, needs=_short_needs, suits=_short_suits),
    Variant("columns", _columns, suits=_columns_suit),
    Variant("simd", PlanBuilder.planner(_simd)),
    Variant("naive", _naive),
)
_PIPELINED = Variant(
    "pipelined",
    _pipelined,
    needs=lambda call: None if all(step == 1 for step in Rows.of(call).steps) else "dense rows",
    suits=_pipelined_suits,
    dtypes=(torch.float32, torch.float64),
)
register(SOFTMAX, cpu=_VARIANTS)
register(SOFTMAX_GRAD, cpu=(_PIPELINED, *_VARIANTS))
