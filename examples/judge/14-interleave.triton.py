# The pairs are joined in registers, so that the store is contiguous.
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(a, b, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    pairs = tl.join(tl.load(a + at, inside), tl.load(b + at, inside))
    tl.store(y + 2 * at[:, None] + tl.arange(0, 2), pairs, inside[:, None])


def solve(A, B, output, N):
    kernel[(triton.cdiv(N, BLOCK),)](A, B, output, N, BLOCK)
