"""A program keeps one tile of c in registers. Triton pipelines the loop's loads, and picks wgmma or
mma.sync for the card: what hopper.cu and mma.cu do by hand.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from opkiln.backends.triton.language import locate, normal, sigmoid, widen


@triton.jit
def matmul(
    c: tl.tuple,
    a: tl.tuple,
    b: tl.tuple,
    bias: tl.tuple,
    m: tensor,
    n: tensor,
    k: tensor,
    ACTIVATION: constexpr,
    WHOLE_STEPS: constexpr,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    DEPTH: constexpr,
    INDEX: constexpr,
) -> None:
    # Programs go down a band of 8 tiles and then across, so that those running share lines of L2.
    down, across = tl.cdiv(m, HEIGHT), tl.cdiv(n, WIDTH)
    matrix, tile = tl.program_id(0).to(INDEX) // (down * across), tl.program_id(0) % (down * across)
    band = tile // (8 * across) * 8
    tall, within = tl.minimum(down - band, 8), tile % (8 * across)
    rows = ((band + within % tall).to(INDEX) * HEIGHT + tl.arange(0, HEIGHT))[:, None]
    columns = ((within // tall).to(INDEX) * WIDTH + tl.arange(0, WIDTH))[None, :]
    inner = tl.arange(0, DEPTH).to(INDEX)
    # Lines past the edge wrap round, and so need no mask.
    left = a.data + locate(matrix, a) + rows % m * a.outer + inner[None, :] * a.inner
    right = b.data + locate(matrix, b) + columns % n * b.outer + inner[:, None] * b.inner
    sums = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first in range(0, k, DEPTH):
        if WHOLE_STEPS:
            x, y = tl.load(left), tl.load(right)
        else:
            x = tl.load(left, inner[None, :] < k - first, 0.0)
            y = tl.load(right, inner[:, None] < k - first, 0.0)
        sums = tl.dot(x, y, sums, input_precision="tf32x3")  # the default would round float32
        left += DEPTH * a.inner
        right += DEPTH * b.inner
    if len(bias):
        sums += widen(tl.load(bias.data + columns % n * bias.step))
    if ACTIVATION == "relu":
        sums = tl.where(sums < 0, 0.0, sums)
    if ACTIVATION == "silu":
        sums *= sigmoid(sums)
    if ACTIVATION == "gelu":
        sums *= normal(sums)
    target = c.data + locate(matrix, c) + rows * c.outer + columns * c.inner
    tl.store(target, sums, (rows < m) & (columns < n))
