"""Launch a pointwise loop on the CPU."""

from pathlib import Path

from opkiln.backends.indexing import INDEX64
from opkiln.backends.pointwise import Loop
from opkiln.core.plan import Launch, Source, instance

_LOOPS = Path(__file__).with_name("include") / "pointwise.h"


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
    entry = instance("pointwise_simd", loop.functor, rows_type, *kinds)
    arguments = (loop.members, rows, INDEX64(space.inner.size), *operands)
    return Launch(Source((_LOOPS, loop.file), entry), arguments)
