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
    """Return the positions that fall to this program, when each takes SIZE of them."""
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
    """Make a constant in the dtype of `like`, without passing through float32."""
    return tl.full((), value, like.dtype)


@triton.jit
def largest(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """`tl.max` drops NaN, and this keeps it."""
    top = tl.max(x, axis)
    if x.dtype.is_floating():
        top = tl.where(tl.max((x != x).to(tl.int32), axis) > 0, float("nan"), top)
    return top


@triton.jit
def or_zero(top: tl.tensor) -> tl.tensor:
    """Return what to subtract before an exponential: the maximum, or 0 if all is masked."""
    return tl.where(top == -float("inf"), 0.0, top)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    s = sigmoid(x)
    return s * (1 + x * (1 - s))


@triton.jit
def normal(x: tl.tensor) -> tl.tensor:
    """Return the probability that a standard normal number is below x."""
    return 0.5 + 0.5 * tl.erf(x * exact(0.7071067811865476, x))


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    return normal(x) + x * exact(0.3989422804014327, x) * tl.exp(-0.5 * x * x)
