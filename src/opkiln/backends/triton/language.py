"""The few helpers that Triton kernels share."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """16-bit floats are computed on in float32. `tl.store` rounds them back, once."""
    if x.dtype == tl.float16 or x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    return x


@triton.jit
def own_block(SIZE: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """The positions that fall to this program, when each takes SIZE of them."""
    return tl.program_id(0).to(INDEX) * SIZE + tl.arange(0, SIZE)


@triton.jit
def locate(position: tl.tensor, walk: tl.tuple) -> tl.tensor:
    """From positions in a box to offsets in memory. `steps.walk` gives the sizes and strides."""
    offset = position * 0
    for dim in tl.static_range(len(walk.sizes)):
        offset += position % walk.sizes[dim] * walk.strides[dim]
        position //= walk.sizes[dim]
    return offset + position * walk.strides[len(walk.sizes)]


@triton.jit
def exact(value: tl.constexpr, like: tl.tensor) -> tl.tensor:
    """A constant in the dtype of `like`, without passing through float32."""
    return tl.full((), value, like.dtype)
