"""The one pointwise kernel. An operator brings only its formula.

It is the twin of cuda/include/pointwise_vectorized.cuh, and has no word about vectors: Triton
works them out from which strides are 1 and which numbers are multiples of 4, 8 or 16.
"""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from opkiln.backends.triton.language import locate, own_block, widen


@triton.jit
def pointwise(loop: tl.tuple, count: tl.tensor, BLOCK: tl.constexpr, INDEX: tl.constexpr) -> None:
    at = own_block(BLOCK, INDEX)
    # A mask that may end anywhere rules vectors out, so only the last program has one.
    if tl.program_id(0) < count // BLOCK:
        _apply(loop, at, None)
    else:
        _apply(loop, at, at < count)


@triton.jit
def _apply(loop: tl.tuple, at: tl.tensor, mask: tl.tensor) -> None:
    values = [widen(tl.load(x.data + x.start + locate(at, x), mask)) for x in loop.inputs]
    if loop.CHANNELS > 1:
        results = loop.FORMULA(at % loop.CHANNELS, *values, *loop.scalars)
    else:
        results = loop.FORMULA(*values, *loop.scalars)
    if len(loop.outputs) == 1:
        _store(loop.outputs[0], at, results, mask)
    else:
        for i in tl.static_range(len(loop.outputs)):
            _store(loop.outputs[i], at, results[i], mask)


@triton.jit
def _store(y: tl.tuple, at: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(y.data + y.start + locate(at, y), value, mask)


@triton.jit
def identity(x: tl.tensor) -> tl.tensor:
    return x
