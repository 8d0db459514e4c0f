"""The launches of the CUDA transposes."""

from opkiln.backends.indexing import Index, common_power_of_two, power_of_two_from
from opkiln.backends.pointwise import Loop
from opkiln.core.builder import sources_beside
from opkiln.core.plan import Launch
from opkiln.core.tensors import ALIGNMENT
from opkiln.ops.transpose.matrices import Matrices, is_worth_tiling

_source = sources_beside(__file__)
_THREADS = 256
SPACE = {"area": (256, 512, 1024, 2048, 4096)}  # of a tile, in elements
# Element size -> a tile's rows and columns: for vectors, and for single elements.
_TILES = {1: (128, 128), 2: (128, 128), 4: (64, 64), 8: (32, 64), 16: (32, 32)}
_SCALAR_TILES = {1: (64, 64), 2: (64, 64), 4: (128, 32), 8: (32, 64), 16: (32, 32)}


def is_worth_staging(loop: Loop) -> bool:
    """Shared memory does not pay for a tiny copy, or for a side that is only a sector long."""
    matrices = Matrices.of(loop)
    is_thin = min(matrices.rows.size, matrices.columns.size) < 8
    return is_worth_tiling(loop) and matrices.y.info.numel >= 2**15 and not is_thin


def naive(loop: Loop) -> Launch:
    return _launch("naive", Matrices.of(loop), 8, 32, (32, 8, 1))


def tiled(loop: Loop) -> Launch:
    return _launch("tiled", Matrices.of(loop), 32, 32, (32, 8, 1))


def swizzled(loop: Loop, area: int = 0) -> Launch:
    matrices = Matrices.of(loop)
    size = matrices.x.info.dtype.itemsize
    width = _vector_width(matrices, size)
    height, breadth = (_TILES if width > 1 else _SCALAR_TILES)[size]
    # A thin matrix gets a thin tile of the same area, and a small one a small tile.
    count = matrices.y.info.numel
    area = area or (256 if count < 2**18 else 1024 if count < 2**21 else height * breadth)
    while height * breadth > max(area, width * width):
        height, breadth = (height // 2, breadth) if height > breadth else (height, breadth // 2)
    rows, columns = (power_of_two_from(axis.size) for axis in (matrices.rows, matrices.columns))
    height = min(rows, max(height, area // columns))
    breadth = min(columns, area // height)
    threads = min(_THREADS, height * breadth // max(width * width, 4) or 1)
    parameters = (threads, height, breadth, width)
    return _launch("swizzled", matrices, height, breadth, (threads, 1, 1), *parameters)


def _vector_width(matrices: Matrices, size: int) -> int:
    """A vector has at most 8 elements, so that a square of them fits in a thread's registers."""
    rows, columns = matrices.rows, matrices.columns
    if rows.strides[0] != 1 or columns.strides[1] != 1:
        return 1
    return common_power_of_two(
        min(8, ALIGNMENT // size),
        *(rows.size, columns.size, rows.strides[1], columns.strides[0]),
        *(stride for axis in matrices.batch.axes if axis.size > 1 for stride in axis.strides),
        *(view.info.misalignment // size for view in (matrices.x, matrices.y)),
    )


def _launch(
    name: str,
    matrices: Matrices,
    height: int,
    breadth: int,
    block: tuple[int, int, int],
    *parameters: int,
) -> Launch:
    index = Index.covering([matrices.x.info, matrices.y.info])
    batch_type, argument = matrices.encode(index, height, breadth)
    source = _source(f"{name}.cu", f"transpose_{name}", *parameters, matrices.x.cpp, batch_type)
    return Launch(source, (argument,), (matrices.num_tiles(height, breadth), 1, 1), block)
