"""The CPU variants of softmax and its gradient, best first."""

from pathlib import Path

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.plan import NULL, Argument, Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.rows import Rows

_PIECE = 8192  # kPiece in simd.cpp
_SUMMARY_BYTES = 16
_STRIP = 512
_SHORT_ROW = 24


def _launch(name: str, entry: str, *arguments: Argument) -> tuple[Launch]:
    return (Launch(Source((Path(__file__).with_name(f"{name}.cpp"),), entry), arguments),)


def _naive(call: Call) -> Work:
    kind, rows = Rows.of(call).for_header(INDEX64)
    return Work(_launch("naive", instance("softmax_naive", kind), rows))


def _simd(call: Call) -> Work:
    rows = Rows.of(call)
    kind, argument = rows.for_header(INDEX64)
    entry = instance("softmax_simd", kind)
    if rows.length <= _PIECE:
        return Work(_launch("simd", entry, argument, NULL))
    parts = rows.space.count * ceil_div(rows.length, _PIECE)
    return Work(_launch("simd", entry, argument, call.scratch()), (parts * _SUMMARY_BYTES,))


def _columns(call: Call) -> Work:
    rows = Rows.of(call)
    kind, argument = rows.for_header(INDEX64, rows.space.in_steps_of(_STRIP))
    breadth, across = rows.space.inner
    entry = instance("softmax_columns", _STRIP, kind)
    return Work(_launch("columns", entry, argument, INDEX64(breadth), INDEX64(*across)))


def _columns_suit(call: Call) -> bool:
    rows = Rows.of(call)
    return rows.space.inner.size >= 8 and (rows.lie_side_by_side or rows.length < _SHORT_ROW)


VARIANTS = (
    Variant("columns", _columns, suits=_columns_suit),
    Variant("simd", _simd),
    Variant("naive", _naive),
)
