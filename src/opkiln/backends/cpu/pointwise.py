"""Launch a pointwise loop on the CPU."""

from pathlib import Path

from opkiln.backends.indexing import INDEX64
from opkiln.backends.pointwise import Loop
from opkiln.core.plan import Launch, Source, instance

_LOOPS = Path(__file__).with_name("include") / "pointwise.h"
_SHORT_ROW = 8
_MANY_ELEMENTS = 2048  # fewer are not worth another compile


def naive(loop: Loop) -> Launch:
    space = loop.space
    space_type, space_argument = space.encode(INDEX64)
    kinds, operands = loop.encode_operands(space)
    entry = instance("pointwise_naive", loop.functor, space_type, *kinds)
    return Launch(Source((_LOOPS, loop.file), entry), (loop.members, space_argument, *operands))


def simd(loop: Loop) -> Launch:
    space = loop.space
    rows_type, rows = space.without(0).encode(INDEX64)
    kinds, operands = loop.encode_operands(space)
    short_rows = space.inner.size < _SHORT_ROW and space.count >= _MANY_ELEMENTS
    entry = instance("pointwise_simd", short_rows, loop.functor, rows_type, *kinds)
    length = INDEX64(space.inner.size)
    return Launch(Source((_LOOPS, loop.file), entry), (loop.members, rows, length, *operands))
