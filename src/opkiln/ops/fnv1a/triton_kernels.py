"""32-bit FNV-1a over an element's four bytes, low byte first, again and again."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor


@triton.jit
def fnv1a(x: tensor, rounds: tensor) -> tensor:
    for _ in range(rounds):
        hashed = tl.full(x.shape, 2166136261, tl.uint32)
        for byte in tl.static_range(4):
            hashed = (hashed ^ (x >> 8 * byte & 0xFF)) * 16777619
        x = hashed
    return x
