"""The row kernels. An operator brings only its rule, which is the twin of one in row_rule.h.

p is the problem: the tensors, `count` rows of `length`, the rule's steps, and its members and
flags. A program works on p.ROWS rows at once, so whatever belongs to a row is a column of values.
"""
# mypy: allow-untyped-decorators, disable-error-code="assignment"

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, own_block, widen

Values: TypeAlias = tl.tuple


class Rule:
    """The base of every rule. Each step returns a tuple, and `own` holds the row inputs' values.

    summarize(p, own, column, count, inputs)  gives the summary of a block of `count` elements; past
                                              the row's end, inputs are 0
    merge(a, b)                               gives the summary of two
    conclude(p, own, summary)                 gives the row outputs' values
    map(p, own, column, inputs, summary)      gives the outputs, and then each column sum's terms
    """

    @staticmethod
    @triton.jit
    def merge(a: Values, b: Values) -> Values:
        return _added(a, b)


@triton.jit
def row_sum(x: tensor) -> tensor:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _added(a: Values, b: Values) -> Values:
    sums = ()
    for i in tl.static_range(len(a)):
        sums += (a[i] + b[i],)
    return sums


@triton.jit
def _address(x: Values, row: tensor, column: tensor) -> tensor:
    return x.data + x.start + locate(row, x) + column * x.step


@triton.jit
def _read(p: Values, x: Values, row: tensor, column: tensor, inside: tensor) -> tensor:
    if x.ABSENT:
        return tl.full((1, 1), x.DEFAULT, p.WIDE)
    elif x.PARAMETER:
        return widen(tl.load(x.data + x.start + column * x.step, column < p.length, 0))
    else:
        return widen(tl.load(_address(x, row, column), inside, 0))


@triton.jit
def _row_inputs(p: Values, row: tensor) -> Values:
    return [_read(p, x, row, 0, row < p.count) for x in p.row_inputs]


@triton.jit
def _conclude(p: Values, row: tensor, own: Values, summary: Values) -> None:
    if len(p.row_outputs) > 0:
        values = p.CONCLUDE(p, own, summary)
        for i in tl.static_range(len(p.row_outputs)):
            if not p.row_outputs[i].ABSENT:
                tl.store(_address(p.row_outputs[i], row, 0), values[i], row < p.count)


@triton.jit
def _map(
    p: Values, row: tensor, column: tensor, own: Values, summary: Values, inputs: Values
) -> Values:
    """Store the outputs, and return the terms of the column sums."""
    inside, terms = (row < p.count) & (column < p.length), ()
    results = p.MAP(p, own, column, inputs, summary)
    for i in tl.static_range(len(results)):
        if i < len(p.outputs):
            tl.store(_address(p.outputs[i], row, column), results[i], inside)
        else:
            terms += (tl.where(inside, results[i], 0),)
    return terms


@triton.jit
def _summarize(p: Values, row: tensor, first: tensor, columns: tensor, own: Values) -> Values:
    """Return a block's summary, and its inputs."""
    column = first + columns
    inside = (row < p.count) & (column < p.length)
    inputs = [_read(p, x, row, column, inside) for x in p.inputs]
    if p.SUMMARIZES:
        # Triton would unroll a sum over the mask in every thread, and take minutes to compile it.
        count = tl.zeros((p.ROWS, 1), p.WIDE) + tl.minimum(p.length - first, p.BLOCK)
        return p.SUMMARIZE(p, own, column, count, inputs), inputs
    else:
        return (), inputs


@triton.jit
def _hold(p: Values, row: tensor, column: tensor) -> Values:
    own = _row_inputs(p, row)
    summary, inputs = _summarize(p, row, 0, column, own)
    _conclude(p, row, own, summary)
    if len(p.outputs) > 0:
        return _map(p, row, column, own, summary, inputs)
    else:
        return ()


@triton.jit
def held(p: Values, partials: Values, INDEX: constexpr) -> None:
    """As in rows/block.cuh, rows sit in registers and are read once.

    With column sums a program stays for many rows, as in rows/column_sums.cuh.
    """
    row, column = own_block(p.ROWS, INDEX)[:, None], tl.arange(0, p.BLOCK)[None, :].to(INDEX)
    sums = _hold(p, row, column)
    if len(partials) > 0:
        part, stride = tl.program_id(0).to(INDEX), tl.num_programs(0).to(INDEX) * p.ROWS
        for _ in range(part * p.ROWS + stride, p.count, stride):
            row += stride
            sums = _added(sums, _hold(p, row, column))
        for i in tl.static_range(len(partials)):
            total = tl.sum(sums[i], 0, keep_dims=True)
            tl.store(partials[i] + part * p.length + column, total, column < p.length)


@triton.jit
def streamed(p: Values, partials: Values, INDEX: constexpr) -> None:
    """Rows of any length go by a block at a time, once for the summary and once for the map."""
    part, columns = tl.program_id(0).to(INDEX), tl.arange(0, p.BLOCK)[None, :].to(INDEX)
    for top in range(part * p.ROWS, p.count, tl.num_programs(0) * p.ROWS):
        row = top + tl.arange(0, p.ROWS)[:, None].to(INDEX)
        own = _row_inputs(p, row)
        summary = _summarize(p, row, 0, columns, own)[0]
        if p.SUMMARIZES:
            for first in range(p.BLOCK, p.length, p.BLOCK):
                summary = p.MERGE(summary, _summarize(p, row, first, columns, own)[0])
        _conclude(p, row, own, summary)
        if len(p.outputs) > 0:
            for first in range(0, p.length, p.BLOCK):
                column = first + columns
                inside = (row < p.count) & (column < p.length)
                inputs = [_read(p, x, row, column, inside) for x in p.inputs]
                terms = _map(p, row, column, own, summary, inputs)
                for i in tl.static_range(len(partials)):
                    at, exists = partials[i] + part * p.length + column, column < p.length
                    tl.store(at, tl.load(at, exists) + tl.sum(terms[i], 0, keep_dims=True), exists)
            tl.debug_barrier()  # Another thread may be the one to read a partial sum next.


@triton.jit
def add_parts(
    sums: tensor,
    partials: tensor,
    parts: tensor,
    length: tensor,
    COLUMNS: constexpr,
    INDEX: constexpr,
) -> None:
    at, total = own_block(COLUMNS, INDEX), tl.zeros((128, COLUMNS), partials.dtype.element_ty)
    for first in range(0, parts, 128):
        part = first + tl.arange(0, 128)[:, None].to(INDEX)
        total += tl.load(partials + part * length + at, (part < parts) & (at < length), 0.0)
    tl.store(sums + at, tl.sum(total, 0), at < length)
