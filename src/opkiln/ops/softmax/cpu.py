"""The CPU variants of softmax and its gradient, best first."""

from pathlib import Path

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.core.plan import NULL, Argument, Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.rows import Rows

_PIECE = 8192  # kPiece in simd.cpp
_SUMMARY_BYTES = 16
_STRIP = 512
_BATCH = 2048
_TINY_ROW, _SHORT_ROW = 24, 256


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
    return rows.space.inner.size >= 8 and (rows.lie_side_by_side or rows.length < _TINY_ROW)


def _short(call: Call) -> Work:
    rows = Rows.of(call)
    together = _BATCH // rows.length
    kind, argument = rows.for_header(INDEX64, rows.space.in_steps_of(together))
    entry = instance("softmax_short", _BATCH, kind)
    return Work(_launch("short", entry, argument, INDEX64(rows.space.inner.size, together)))


def _short_needs(call: Call) -> str | None:
    rows = Rows.of(call)
    are_dense = set(rows.steps) == {1} and set(rows.space.inner.strides) == {rows.length}
    if are_dense and rows.length <= _SHORT_ROW:
        return None
    return f"rows of at most {_SHORT_ROW} that follow one another in memory"


def _short_suits(call: Call) -> bool:
    longest = 40 if len(call.inputs) == 2 else 95  # the gradient has less to hide its copies behind
    return 5 <= Rows.of(call).length <= longest


VARIANTS = (
    Variant("short", _short, needs=_short_needs, suits=_short_suits),
    Variant("columns", _columns, suits=_columns_suit),
    Variant("simd", _simd),
    Variant("naive", _naive),
)
