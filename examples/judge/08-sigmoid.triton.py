# Triton picks the width of the loads itself.
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(y + at, tl.sigmoid(tl.load(x + at, inside)), inside)


def solve(X, Y, N):
    kernel[(triton.cdiv(N, BLOCK),)](X, Y, N, BLOCK)
