"""The CPU variants of a scan, best first."""

from functools import partial
from pathlib import Path

from opkiln.backends.indexing import INDEX64
from opkiln.core.plan import NULL, Argument, Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.cumsum.scan import encode
from opkiln.ops.rows import Rows

_STRIP = 512
# Pieces depend on the shape alone, so that the number of threads never changes a result.
_FEW_ROWS = 8
_ELEMENTS_PER_PIECE = 2**16


def variants(backwards: bool) -> list[Variant]:
    return [
        Variant("columns", partial(_columns, backwards), suits=_columns_suit),
        Variant("rows", partial(_rows, backwards)),
        Variant("naive", partial(_naive, backwards)),
    ]


def _launch(entry: str, *arguments: Argument) -> tuple[Launch]:
    return (Launch(Source((Path(__file__).with_name("simd.cpp"),), entry), arguments),)


def _naive(backwards: bool, call: Call) -> Work:
    kind, scan = encode(Rows.of(call), backwards, INDEX64)
    return Work(_launch(instance("scan_naive", kind), scan))


def _rows(backwards: bool, call: Call) -> Work:
    rows = Rows.of(call)
    kind, scan = encode(rows, backwards, INDEX64)
    entry, pieces = instance("scan_rows", kind), rows.length // _ELEMENTS_PER_PIECE
    if pieces < 2 or rows.space.count >= _FEW_ROWS:
        return Work(_launch(entry, scan, INDEX64(1), NULL))
    return Work(
        _launch(entry, scan, INDEX64(pieces), call.scratch()), (rows.space.count * pieces * 8,)
    )


def _columns(backwards: bool, call: Call) -> Work:
    rows = Rows.of(call)
    kind, scan = encode(rows, backwards, INDEX64, rows.space.in_steps_of(_STRIP))
    breadth, across = rows.space.inner
    return Work(_launch(instance("scan_columns", _STRIP, kind), scan, INDEX64(breadth, *across)))


def _columns_suit(call: Call) -> bool:
    rows = Rows.of(call)
    return rows.lie_side_by_side and rows.space.inner.size >= 8
