"""The CUDA variants of a scan, best first."""

from functools import partial
from pathlib import Path

from opkiln.backends.indexing import INDEX64, Index, ceil_div, power_of_two_from
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import NULL, Argument, Fill, Launch, Source, Work, constant, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.cumsum.scan import encode
from opkiln.ops.rows import Rows

THREADS = 256
_NAIVE_THREADS = 256


def variants(backwards: bool) -> list[Variant]:
    return [
        Variant(
            "columns", partial(_columns, backwards), suits=lambda c: Rows.of(c).lie_side_by_side
        ),
        Variant("single_pass", partial(_single_pass, backwards)),
        Variant("naive", partial(_naive, backwards)),
    ]


def _source(file: str, kernel: str, *parameters: object) -> Source:
    return Source((Path(__file__).with_name(file),), instance(kernel, *parameters))


def _value_bytes(rows: Rows) -> int:
    return widened(rows.tensors[0].dtype).itemsize


def _naive(backwards: bool, call: Call) -> Work:
    rows, block = Rows.of(call), (_NAIVE_THREADS, 1, 1)
    kind, argument = encode(rows, backwards, Index.covering(rows.tensors))
    tiles, totals = ceil_div(rows.length, _NAIVE_THREADS), call.scratch()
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
    return Work((first, middle, last), (rows.space.count * tiles * _value_bytes(rows),))


def _single_pass(backwards: bool, call: Call) -> Work:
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
    kind, argument = encode(rows, backwards, Index.covering(rows.tensors))
    parameters = (THREADS, lanes, width, count, ragged, levels, kind)
    launch = Launch(
        _source("single_pass.cu", "scan_single_pass", *parameters),
        (argument, call.scratch() if levels else NULL, constant("I", tiles, posts)),
        grid=(ceil_div(rows.space.count, THREADS // lanes) * tiles, 1, 1),
        block=(THREADS, 1, 1),
    )
    if not levels:
        return Work((launch,))
    nbytes = 8 + rows.space.count * posts * 2 * _value_bytes(rows)
    return Work((Fill(call.scratch().slot, nbytes), launch), (nbytes,))


def _columns(backwards: bool, call: Call) -> Work:
    rows = Rows.of(call)
    cut = rows.cut_across(THREADS, 8, 2 * call.target.processors)
    kind, argument = encode(rows, backwards, Index.covering(rows.tensors), cut.space)

    def launch(totals_only: bool, parts: Argument) -> Launch:
        parameters = (totals_only, THREADS, cut.across, cut.width, cut.held, kind)
        source = _source("columns.cu", "scan_columns", *parameters)
        return Launch(source, (argument, parts), (cut.blocks, cut.parts, 1), (THREADS, 1, 1))

    if cut.parts == 1:
        return Work((launch(False, NULL),))
    steps = (launch(True, call.scratch()), launch(False, call.scratch()))
    return Work(steps, (cut.partial_results * _value_bytes(rows),))
