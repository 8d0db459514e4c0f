"""The launch of the CPU's transpose."""

from opkiln.backends.indexing import INDEX64
from opkiln.backends.pointwise import Loop
from opkiln.core.builder import sources_beside
from opkiln.core.plan import Launch, instance
from opkiln.ops.transpose.matrices import Matrices

HEIGHT, BREADTH_BYTES = 512, 256


def blocked(loop: Loop) -> Launch:
    matrices = Matrices.of(loop)
    breadth = BREADTH_BYTES // matrices.x.info.dtype.itemsize
    batch_type, argument = matrices.encode(INDEX64, HEIGHT, breadth)
    entry = instance("transpose_blocked", HEIGHT, breadth, matrices.x.cpp, batch_type)
    return Launch(sources_beside(__file__)("blocked.cpp", entry), (argument,))
