"""The launch of the CPU's transpose."""

from pathlib import Path

from opkiln.backends.indexing import INDEX64
from opkiln.backends.pointwise import Loop
from opkiln.core.plan import Launch, Source, instance
from opkiln.ops.transpose.matrices import Matrices

HEIGHT, BREADTH_BYTES = 512, 256


def blocked(loop: Loop) -> Launch:
    matrices = Matrices.of(loop)
    breadth = BREADTH_BYTES // matrices.x.info.dtype.itemsize
    batch_type, argument = matrices.encode(INDEX64, HEIGHT, breadth)
    entry = instance("transpose_blocked", HEIGHT, breadth, matrices.x.cpp, batch_type)
    return Launch(Source((Path(__file__).with_name("blocked.cpp"),), entry), (argument,))
