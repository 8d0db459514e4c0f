"""Describe a batch of matrices to TMA, for the Boxes of sm90/tile.cuh."""

from dataclasses import replace

from opkiln.backends.indexing import Index
from opkiln.core.plan import Struct, TensorMap, struct
from opkiln.core.symbolic import gcd
from opkiln.core.tensors import TensorInfo

BOX_ROW_BYTES = 128


def tensor_map(
    slot: int, info: TensorInfo, by_rows: bool = True, rows: int = 64
) -> tuple[TensorMap, int]:
    """Return the map, and the elements from one matrix's number to the next.

    A map has one dimension for the batch, so that steps by the greatest common stride.
    """
    size = info.dtype.itemsize
    batch = [(n, step) for n, step in zip(info.shape[:-2], info.strides[:-2], strict=True) if n > 1]
    unit = gcd(*(step for _, step in batch)) or 8
    count = sum((n - 1) * step for n, step in batch) // unit + 1
    fast, slow = (-1, -2) if by_rows else (-2, -1)
    pitch = info.strides[slow] if info.shape[slow] > 1 else 8
    sizes = (info.shape[fast], info.shape[slow], count)
    box = (BOX_ROW_BYTES // size, rows, 1)
    return TensorMap(slot, size, sizes, (pitch * size, unit * size), box), unit


def tma_tensor(
    slot: int,
    info: TensorInfo,
    index: Index,
    by_rows: bool = True,
    rows: int = 64,
    adds: bool = False,
) -> Struct:
    """Return a `TmaTensor<Index>` argument. With `adds`, a kernel may add to the tensor."""
    recipe, unit = tensor_map(slot, info, by_rows, rows)
    return struct(replace(recipe, adds_in=info.dtype) if adds else recipe, index.divisor(unit))
