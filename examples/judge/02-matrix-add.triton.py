# Contiguous matrices add as vectors of N * N.
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(a, b, c, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(c + at, tl.load(a + at, inside) + tl.load(b + at, inside), inside)


def solve(A, B, C, N):
    kernel[(triton.cdiv(N * N, BLOCK),)](A, B, C, N * N, BLOCK)
