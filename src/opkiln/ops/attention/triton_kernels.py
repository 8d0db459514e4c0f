"""FlashAttention. A program keeps some queries, and streams the keys past them under an online
softmax. The gradients recompute the weights from each query's saved maximum and sum.

p is the problem, and h a head: the position in the outer and in the inner space of problem.py.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, or_zero, widen

LOG2E = constexpr(1.4426950408889634)


@triton.jit
def _at(x: tl.tuple, h: tl.tuple, rows: tensor, columns: tensor) -> tensor:
    return (
        x.data + locate(h[0], x.outer) + locate(h[1], x.inner) + rows * x.row + columns * x.column
    )


@triton.jit
def _rows(x: tl.tuple, h: tl.tuple, rows: tensor, length: tensor, EDGE: constexpr) -> tensor:
    """Padded with zeros. Only at an EDGE may rows lie past `length`."""
    columns = tl.arange(0, x.PADDED)[None, :]
    if EDGE or x.WIDTH < x.PADDED:
        inside = (rows[:, None] < length) & (columns < x.WIDTH)
        return tl.load(_at(x, h, rows[:, None], columns), inside, 0.0)
    else:
        return tl.load(_at(x, h, rows[:, None], columns))


@triton.jit
def _put(x: tl.tuple, h: tl.tuple, rows: tensor, length: tensor, values: tensor) -> None:
    columns = tl.arange(0, x.PADDED)[None, :]
    tl.store(
        _at(x, h, rows[:, None], columns), values, (rows[:, None] < length) & (columns < x.WIDTH)
    )


@triton.jit
def _dot(a: tensor, b: tensor, sums: tensor = None) -> tensor:
    return tl.dot(a.to(b.dtype), b, sums, input_precision="tf32x3")


@triton.jit
def _masked(
    p: tl.tuple, h: tl.tuple, scores: tensor, i: tensor, j: tensor, EDGE: constexpr
) -> tensor:
    """i and j are the queries and the keys, shaped to broadcast as the scores lie."""
    if p.MASK != "":
        mask = tl.load(_at(p.mask, h, i, j), (i < p.queries) & (j < p.keys), 0)
        scores = tl.where(mask != 0, scores, -float("inf")) if p.MASK == "bool" else scores + mask
    if EDGE:
        scores = tl.where(
            (j < p.keys) & (j <= i) if p.CAUSAL else j < p.keys, scores, -float("inf")
        )
    return scores


@triton.jit
def _keys_seen(p: tl.tuple, first: tensor, QUERIES: constexpr, KEYS: constexpr) -> tl.tuple:
    """The bounds of the whole tiles that all of the queries see, and of the rest that any sees."""
    if p.CAUSAL:
        return 0, tl.minimum(first, p.keys) // KEYS * KEYS, tl.minimum(first + QUERIES, p.keys)
    else:
        return 0, p.keys // KEYS * KEYS, p.keys


@triton.jit
def _own_queries(p: tl.tuple, QUERIES: constexpr, INDEX: constexpr) -> tl.tuple:
    """The head and the first query. Under a causal mask the last have most work, and go first."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(p.queries, QUERIES)
    head = program // tiles
    return (head // p.members, head % p.members), (tiles - 1 - program % tiles) * QUERIES


@triton.jit
def forward(p: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    h, first = _own_queries(p, QUERIES, INDEX)
    i, bounds = first + tl.arange(0, QUERIES), _keys_seen(p, first, QUERIES, KEYS)
    q = _rows(p.q, h, i, p.queries, True)
    top, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, p.v.PADDED), tl.float32)
    # A positive scale can wait, and join the multiplication that the exponential needs anyway.
    unit = p.scale * LOG2E if p.RAW else LOG2E
    for edge in tl.static_range(2):
        for start in range(bounds[edge], bounds[edge + 1], KEYS):
            j = start + tl.arange(0, KEYS).to(INDEX)
            scores = _dot(q, _rows(p.k, h, j, p.keys, edge).T)
            scores = _masked(
                p, h, scores if p.RAW else scores * p.scale, i[:, None], j[None, :], edge
            )
            higher = tl.maximum(top, tl.max(scores, 1))
            shift = or_zero(higher)
            if p.RAW:
                weights = tl.exp2(scores * unit - (shift * unit)[:, None])
            else:
                weights = tl.exp2((scores - shift[:, None]) * unit)
            shrink = tl.exp2((top - shift) * unit)
            top, total = higher, total * shrink + tl.sum(weights, 1)
            sums = _dot(weights, _rows(p.v, h, j, p.keys, edge), sums * shrink[:, None])
    inverse = tl.where(total == 0, 0.0, 1 / total)
    _put(p.out, h, i, p.queries, sums * inverse[:, None])
    if p.STATS:
        tl.store(_at(p.stats, h, i, 0), or_zero(top) * (p.scale if p.RAW else 1.0), i < p.queries)
        tl.store(_at(p.stats, h, i, 1), inverse, i < p.queries)


@triton.jit
def note_means(p: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    """The mean of a row's weights' gradients is grad . out."""
    h, first = _own_queries(p, QUERIES, INDEX)
    i = first + tl.arange(0, QUERIES)
    products = widen(_rows(p.out, h, i, p.queries, True)) * _rows(p.grad, h, i, p.queries, True)
    tl.store(_at(p.notes, h, i, 0), tl.sum(products, 1), i < p.queries)


@triton.jit
def _gradients(
    p: tl.tuple, h: tl.tuple, products: tensor, pulls: tensor, i: tensor, j: tensor, EDGE: constexpr
) -> tl.tuple:
    """The weights and the scores' gradients, from q . k and grad . v."""
    exists = i < p.queries
    top = tl.load(_at(p.stats, h, i, 0), exists, float("inf"))
    inverse = tl.load(_at(p.stats, h, i, 1), exists, 0.0)
    weights = tl.exp2((_masked(p, h, products * p.scale, i, j, EDGE) - top) * LOG2E) * inverse
    return weights, weights * (pulls - tl.load(_at(p.notes, h, i, 0), exists, 0.0))


@triton.jit
def query_gradient(p: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    h, first = _own_queries(p, QUERIES, INDEX)
    i, bounds = first + tl.arange(0, QUERIES), _keys_seen(p, first, QUERIES, KEYS)
    q, grad = _rows(p.q, h, i, p.queries, True), _rows(p.grad, h, i, p.queries, True)
    dq = tl.zeros((QUERIES, p.q.PADDED), tl.float32)
    for edge in tl.static_range(2):
        for start in range(bounds[edge], bounds[edge + 1], KEYS):
            j = start + tl.arange(0, KEYS).to(INDEX)
            k, v = _rows(p.k, h, j, p.keys, edge), _rows(p.v, h, j, p.keys, edge)
            ds = _gradients(p, h, _dot(q, k.T), _dot(grad, v.T), i[:, None], j[None, :], edge)[1]
            dq = _dot(ds, k, dq)
    _put(p.dq, h, i, p.queries, dq * p.scale)


@triton.jit
def key_gradients(p: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    """Here the keys stay and the queries stream, so the scores are computed transposed."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(p.keys, KEYS)
    group, first = program // tiles, program % tiles * KEYS
    j, shared = first + tl.arange(0, KEYS), (group, group * 0)
    k, v = _rows(p.k, shared, j, p.keys, True), _rows(p.v, shared, j, p.keys, True)
    dk, dv = tl.zeros((KEYS, p.k.PADDED), tl.float32), tl.zeros((KEYS, p.v.PADDED), tl.float32)
    for member in range(p.members):
        h = (group, group * 0 + member)
        for start in range(first // QUERIES * QUERIES if p.CAUSAL else 0, p.queries, QUERIES):
            i = start + tl.arange(0, QUERIES).to(INDEX)
            q, grad = _rows(p.q, h, i, p.queries, True), _rows(p.grad, h, i, p.queries, True)
            weights, ds = _gradients(
                p, h, _dot(k, q.T), _dot(v, grad.T), i[None, :], j[:, None], True
            )
            dv, dk = _dot(weights, grad, dv), _dot(ds, q, dk)
    _put(p.dk, shared, j, p.keys, dk * p.scale)
    _put(p.dv, shared, j, p.keys, dv)


@triton.jit
def mask_gradient(p: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    """A tile of the mask's gradient is the sum over every tile of scores that it was added to."""
    program = tl.program_id(0).to(INDEX)
    down, across = tl.cdiv(p.mask_rows, QUERIES), tl.cdiv(p.mask_columns, KEYS)
    group, top, left = (
        program // across // down,
        program // across % down * QUERIES,
        program % across * KEYS,
    )
    sums = tl.zeros((QUERIES, KEYS), tl.float32)
    for member in range(p.members):
        h = (group, group * 0 + member)
        for first in range(top, p.queries, down * QUERIES):
            i = first + tl.arange(0, QUERIES).to(INDEX)
            q, grad = _rows(p.q, h, i, p.queries, True), _rows(p.grad, h, i, p.queries, True)
            for start in range(left, p.keys, across * KEYS):
                j = start + tl.arange(0, KEYS).to(INDEX)
                k, v = _rows(p.k, h, j, p.keys, True), _rows(p.v, h, j, p.keys, True)
                sums += _gradients(
                    p, h, _dot(q, k.T), _dot(grad, v.T), i[:, None], j[None, :], True
                )[1]
    if p.SUMS_ROWS:
        sums = tl.broadcast_to(tl.sum(sums, 0, keep_dims=True), QUERIES, KEYS)
    if p.SUMS_COLUMNS:
        sums = tl.broadcast_to(tl.sum(sums, 1, keep_dims=True), QUERIES, KEYS)
    rows, columns = top + tl.arange(0, QUERIES)[:, None], left + tl.arange(0, KEYS)[None, :]
    inside = (rows < p.mask_rows) & (columns < p.mask_columns)
    tl.store(_at(p.dmask, (group, group * 0), rows, columns), sums, inside)
