# One program reads the same stretch of both halves.
import triton
import triton.language as tl

BLOCK = 1024


@triton.jit
def kernel(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    a, b = tl.load(x + at, inside), tl.load(x + n + at, inside)
    tl.store(y + at, a * tl.sigmoid(a) * b, inside)


def solve(input, output, N):
    kernel[(triton.cdiv(N // 2, BLOCK),)](input, output, N // 2, BLOCK)
