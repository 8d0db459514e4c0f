"""Describe a batch of matrices to Hopper's copy engine, for the Slabs of hopper.cuh."""

import math

from opkiln.core.plan import TensorMap
from opkiln.core.tensors import TensorInfo

SLAB_COLUMNS = 64


def tensor_map(
    slot: int, info: TensorInfo, by_rows: bool = True, rows: int = 64
) -> tuple[TensorMap, int]:
    """The map, and the elements from one matrix's number to the next.

    A map has one dimension for the batch, so that steps by the greatest common stride.
    """
    size = info.dtype.itemsize
    batch = [(n, step) for n, step in zip(info.shape[:-2], info.strides[:-2], strict=True) if n > 1]
    unit = math.gcd(*(step for _, step in batch)) or 8
    count = sum((n - 1) * step for n, step in batch) // unit + 1
    fast, slow = (-1, -2) if by_rows else (-2, -1)
    pitch = info.strides[slow] if info.shape[slow] > 1 else 8
    sizes = (info.shape[fast], info.shape[slow], count)
    return TensorMap(slot, size, sizes, (pitch * size, unit * size), (SLAB_COLUMNS, rows, 1)), unit
