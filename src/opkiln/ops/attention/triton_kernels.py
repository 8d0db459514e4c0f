"""FlashAttention. A program keeps some queries, and streams the keys past them under an online
softmax. The gradients recompute P from each query's saved maximum and sum.

problem.h has the formulas. `h` is a head: its position in the outer and the inner space, and the
number of its keys.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, or_zero, widen

LOG2E = constexpr(1.4426950408889634)
LARGE_SCORE = constexpr(512.0)  # See kLargeScore in cuda/softmax.cuh.


@triton.jit
def _at(x: tl.tuple, h: tl.tuple, rows: tensor, columns: tensor) -> tensor:
    return (
        x.data + locate(h[0], x.outer) + locate(h[1], x.inner) + rows * x.row + columns * x.column
    )


@triton.jit
def _head(params: tl.tuple, group: tensor, member: tensor) -> tl.tuple:
    keys = params.keys
    if params.LENGTHS:
        x = params.key_lengths
        words = _at(x, (group, member), 0, 0)
        length = tl.load(words).to(tl.int64)
        if x.WORDS == 2:
            length = length & 0xFFFFFFFF | tl.load(words + 1).to(tl.int64) << 32
        keys = tl.minimum(tl.maximum(length, 0), keys).to(keys.dtype)
    return group, member, keys


@triton.jit
def _philox(low: tensor, high: tensor) -> tl.tuple:
    for turn in tl.static_range(7):
        product = low.to(tl.uint64) * 0xD256D193
        low = (
            (product >> 32).to(tl.uint32) ^ high ^ tl.full((), turn * 0x9E3779B9 % 2**32, tl.uint32)
        )
        high = product.to(tl.uint32)
    return low, high


@triton.jit
def _dropout(params: tl.tuple, h: tl.tuple, i: tensor, j: tensor) -> tensor:
    """Return what dropout multiplies each weight by. dropout.h explains the draws."""
    x = params.dropout
    stream = tl.load(x.seed) + locate(h[0], x.outer) + locate(h[1], x.inner)
    origin = _philox(stream.to(tl.uint32), (stream >> 32).to(tl.uint32))
    i, j = tl.broadcast(i, j)
    words = _philox(origin[0] + (i & ~8).to(tl.uint32), origin[1] + (j & ~8).to(tl.uint32))
    word = tl.where((i & 8) != 0, words[1], words[0])
    draws = tl.where((j & 8) != 0, word >> 16, word & 0xFFFF).to(tl.int32)
    return tl.where(draws >= x.threshold, x.scale, 0.0)


@triton.jit
def _rows(x: tl.tuple, h: tl.tuple, rows: tensor, length: tensor, EDGE: constexpr) -> tensor:
    """Load rows, padded with zeros. Only at an EDGE may rows lie past `length`."""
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
    params: tl.tuple, h: tl.tuple, s: tensor, i: tensor, j: tensor, EDGE: constexpr
) -> tensor:
    """i and j are the queries and the keys, shaped to broadcast as S lies."""
    if params.MASK != "":
        mask = tl.load(_at(params.mask, h, i, j), (i < params.queries) & (j < params.keys), 0)
        s = tl.where(mask != 0, s, -float("inf")) if params.MASK == "bool" else s + mask
    if EDGE:
        seen = j < h[2]
        if params.LEFT:
            seen &= j >= i - params.left
        if params.RIGHT:
            seen &= j - params.right <= i
        s = tl.where(seen, s, -float("inf"))
    return s


@triton.jit
def _keys_seen(
    params: tl.tuple, h: tl.tuple, first: tensor, QUERIES: constexpr, KEYS: constexpr
) -> tl.tuple:
    """Return the bounds of the whole tiles that every query sees, and of the remaining keys."""
    begin, whole, end = 0, h[2], h[2]
    if params.RIGHT:
        whole = tl.minimum(first, whole - params.right) + params.right
        end = tl.minimum(first + QUERIES, end - params.right) + params.right
    if params.LEFT:
        begin = tl.maximum(first - params.left, 0) // KEYS * KEYS
        whole = begin
    return begin, whole // KEYS * KEYS, end


@triton.jit
def _own_queries(params: tl.tuple, QUERIES: constexpr, INDEX: constexpr) -> tl.tuple:
    """Return the head and the first query. The last tiles go first, as they have most work."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(params.queries, QUERIES)
    head = program // tiles
    return _head(params, head // params.members, head % params.members), (
        tiles - 1 - program % tiles
    ) * QUERIES


@triton.jit
def _scaled(params: tl.tuple, products: tensor) -> tensor:
    """Adding 0 keeps the product from being fused with a later subtraction, and left unrounded."""
    return tl.fma(products, params.scale, 0.0)


@triton.jit
def _attend(
    params: tl.tuple,
    h: tl.tuple,
    q: tensor,
    i: tensor,
    bounds: tl.tuple,
    KEYS: constexpr,
    RAW: constexpr,
) -> tl.tuple:
    """Return each row's maximum, its sum, and its O times that sum.

    With RAW the scale waits, and joins the multiplication that the exponential needs anyway. That
    is accurate only while the maximum is not large. So it starts at the lowest value allowed, and
    since it only rises, its last value shows whether all was well.
    """
    row_sum = tl.zeros(i.shape, tl.float32)
    row_max = tl.full(i.shape, -LARGE_SCORE / params.scale if RAW else -float("inf"), tl.float32)
    sums = tl.zeros((i.shape[0], params.v.PADDED), tl.float32)
    exp2_scale = params.scale * LOG2E if RAW else LOG2E
    for edge in tl.static_range(2):
        for start in range(bounds[edge], bounds[edge + 1], KEYS):
            j = start + tl.arange(0, KEYS).to(i.dtype)
            s = _dot(q, _rows(params.k, h, j, h[2], edge).T)
            s = _masked(params, h, s if RAW else _scaled(params, s), i[:, None], j[None, :], edge)
            new_max = tl.maximum(row_max, tl.max(s, 1))
            shift = new_max if RAW else or_zero(new_max)
            if RAW:
                p = tl.exp2(s * exp2_scale - (shift * exp2_scale)[:, None])
            else:
                p = tl.exp2((s - shift[:, None]) * exp2_scale)
            factor = tl.exp2((row_max - shift) * exp2_scale)
            row_max, row_sum = new_max, row_sum * factor + tl.sum(p, 1)
            if params.DROPS:
                p *= _dropout(params, h, i[:, None], j[None, :]) != 0
            sums = _dot(p, _rows(params.v, h, j, h[2], edge), sums * factor[:, None])
    return row_max * params.scale if RAW else or_zero(row_max), row_sum, sums


@triton.jit
def forward(params: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    h, first = _own_queries(params, QUERIES, INDEX)
    i, bounds = first + tl.arange(0, QUERIES), _keys_seen(params, h, first, QUERIES, KEYS)
    q = _rows(params.q, h, i, params.queries, True)
    row_max, row_sum, sums = _attend(params, h, q, i, bounds, KEYS, params.RAW)
    if params.RAW:  # noqa: SIM102 (this test is made while compiling, and the next while running)
        if tl.max(tl.where(i < params.queries, tl.abs(row_max), 0)) > LARGE_SCORE - 1:
            # This is rare, so its tiles are small, and take no registers from the usual path.
            row_max, row_sum, sums = _attend(params, h, q, i, bounds, min(KEYS, 32), False)
    inverse = tl.where(row_sum == 0, 0.0, 1 / row_sum)
    factor = inverse * params.dropout.scale if params.DROPS else inverse
    _put(params.out, h, i, params.queries, sums * factor[:, None])
    if params.STATS:
        tl.store(_at(params.stats, h, i, 0), row_max, i < params.queries)
        tl.store(_at(params.stats, h, i, 1), inverse, i < params.queries)


@triton.jit
def preprocess(params: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    """Store D = rowsum(dO * O)."""
    h, first = _own_queries(params, QUERIES, INDEX)
    i = first + tl.arange(0, QUERIES)
    products = widen(_rows(params.out, h, i, params.queries, True)) * _rows(
        params.dout, h, i, params.queries, True
    )
    tl.store(_at(params.backward_stats, h, i, 0), tl.sum(products, 1), i < params.queries)


@triton.jit
def _gradients(
    params: tl.tuple,
    h: tl.tuple,
    products: tensor,
    dp: tensor,
    i: tensor,
    j: tensor,
    EDGE: constexpr,
) -> tl.tuple:
    """Return P and dS, from Q K^T and dP."""
    exists = i < params.queries
    row_max = tl.load(_at(params.stats, h, i, 0), exists, float("inf"))
    inverse = tl.load(_at(params.stats, h, i, 1), exists, 0.0)
    s = _masked(params, h, _scaled(params, products), i, j, EDGE)
    p = tl.exp2(tl.minimum(s - row_max, 0.0) * LOG2E) * inverse
    delta = tl.load(_at(params.backward_stats, h, i, 0), exists, 0.0)
    if params.DROPS:
        factor = _dropout(params, h, i, j)
        return p * factor, p * (dp * factor - delta)
    else:
        return p, p * (dp - delta)


@triton.jit
def query_gradient(params: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    h, first = _own_queries(params, QUERIES, INDEX)
    i, bounds = first + tl.arange(0, QUERIES), _keys_seen(params, h, first, QUERIES, KEYS)
    q, dout = (
        _rows(params.q, h, i, params.queries, True),
        _rows(params.dout, h, i, params.queries, True),
    )
    dq = tl.zeros((QUERIES, params.q.PADDED), tl.float32)
    for edge in tl.static_range(2):
        for start in range(bounds[edge], bounds[edge + 1], KEYS):
            j = start + tl.arange(0, KEYS).to(INDEX)
            k, v = (
                _rows(params.k, h, j, h[2], edge),
                _rows(params.v, h, j, h[2], edge),
            )
            ds = _gradients(params, h, _dot(q, k.T), _dot(dout, v.T), i[:, None], j[None, :], edge)[
                1
            ]
            dq = _dot(ds, k, dq)
    _put(params.dq, h, i, params.queries, dq * params.scale)


@triton.jit
def key_gradients(params: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    """Here the keys stay and the queries stream, so S is computed transposed."""
    program, tiles = tl.program_id(0).to(INDEX), tl.cdiv(params.keys, KEYS)
    group, first = program // tiles, program % tiles * KEYS
    j, shared = first + tl.arange(0, KEYS), _head(params, group, group * 0)
    k, v = (
        _rows(params.k, shared, j, shared[2], True),
        _rows(params.v, shared, j, shared[2], True),
    )
    dk, dv = (
        tl.zeros((KEYS, params.k.PADDED), tl.float32),
        tl.zeros((KEYS, params.v.PADDED), tl.float32),
    )
    begin, end = 0, params.queries
    if params.RIGHT:
        begin = tl.maximum(first - params.right, 0)
    if params.LEFT:
        end = tl.minimum(first + KEYS, end - params.left) + params.left
    if params.LENGTHS:
        end = tl.where(first < shared[2], end, 0)
    begin = begin // QUERIES * QUERIES
    # The queries from `clear` on see all of these keys. A key past the end is never stored.
    clear = end if params.LEFT or params.LENGTHS else begin
    if params.RIGHT:
        clear = tl.maximum(clear, tl.cdiv(first + KEYS - params.right, QUERIES) * QUERIES)
    bounds = begin, tl.minimum(clear, end), end
    for member in range(params.members):
        h = (group, group * 0 + member, shared[2])
        for part in tl.static_range(1 if params.LEFT or params.LENGTHS else 2):
            for start in range(bounds[part], bounds[part + 1], QUERIES):
                i = start + tl.arange(0, QUERIES).to(INDEX)
                q, dout = (
                    _rows(params.q, h, i, params.queries, True),
                    _rows(params.dout, h, i, params.queries, True),
                )
                p, ds = _gradients(
                    params, h, _dot(k, q.T), _dot(v, dout.T), i[None, :], j[:, None], part == 0
                )
                dv, dk = _dot(p, dout, dv), _dot(ds, q, dk)
    _put(params.dk, shared, j, params.keys, dk * params.scale)
    _put(params.dv, shared, j, params.keys, dv)


@triton.jit
def mask_gradient(params: tl.tuple, QUERIES: constexpr, KEYS: constexpr, INDEX: constexpr) -> None:
    """A tile of the mask's gradient is the sum over every tile of S that it was added to."""
    program = tl.program_id(0).to(INDEX)
    down, across = tl.cdiv(params.mask_rows, QUERIES), tl.cdiv(params.mask_columns, KEYS)
    group, top, left = (
        program // across // down,
        program // across % down * QUERIES,
        program % across * KEYS,
    )
    sums = tl.zeros((QUERIES, KEYS), tl.float32)
    for member in range(params.members):
        h = _head(params, group, group * 0 + member)
        for first in range(top, params.queries, down * QUERIES):
            i = first + tl.arange(0, QUERIES).to(INDEX)
            q, dout = (
                _rows(params.q, h, i, params.queries, True),
                _rows(params.dout, h, i, params.queries, True),
            )
            for start in range(left, params.keys, across * KEYS):
                j = start + tl.arange(0, KEYS).to(INDEX)
                k, v = (
                    _rows(params.k, h, j, h[2], True),
                    _rows(params.v, h, j, h[2], True),
                )
                sums += _gradients(
                    params, h, _dot(q, k.T), _dot(dout, v.T), i[:, None], j[None, :], True
                )[1]
    if params.SUMS_ROWS:
        sums = tl.broadcast_to(tl.sum(sums, 0, keep_dims=True), QUERIES, KEYS)
    if params.SUMS_COLUMNS:
        sums = tl.broadcast_to(tl.sum(sums, 1, keep_dims=True), QUERIES, KEYS)
    rows, columns = top + tl.arange(0, QUERIES)[:, None], left + tl.arange(0, KEYS)[None, :]
    inside = (rows < params.mask_rows) & (columns < params.mask_columns)
    tl.store(_at(params.dmask, (group, group * 0), rows, columns), sums, inside)
