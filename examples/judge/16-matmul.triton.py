# A program keeps one tile of C in registers. Without input_precision, tl.dot rounds to TF32.
import triton
import triton.language as tl

TILE, DEPTH = 64, 32


@triton.jit
def kernel(a, b, c, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tl.program_id(1) * TILE + tl.arange(0, TILE))[None, :]
    sums = tl.zeros((TILE, TILE), tl.float32)
    for first in range(0, N, DEPTH):
        inner = first + tl.arange(0, DEPTH)
        left = tl.load(a + rows * N + inner[None, :], (rows < M) & (inner[None, :] < N), 0.0)
        right = tl.load(b + inner[:, None] * K + columns, (inner[:, None] < N) & (columns < K), 0.0)
        sums += tl.dot(left, right, input_precision="tf32x3")
    tl.store(c + rows * K + columns, sums, (rows < M) & (columns < K))


def solve(A, B, C, M, N, K):
    kernel[triton.cdiv(M, TILE), triton.cdiv(K, TILE)](A, B, C, M, N, K, TILE, DEPTH)
