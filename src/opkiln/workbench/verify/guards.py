"""Allocate poisoned memory, which shows what a kernel left unwritten or wrote out of bounds."""

import threading

import torch
from torch import Tensor

from opkiln.backends.runtime import Allocate
from opkiln.core.tensors import Shape, TensorInfo

_MARGIN = 256  # Each side has this many bytes, which is a multiple of every alignment.
POISON = 0xFF  # Bytes of this value read as NaN in every floating dtype.


class Guards(threading.local):
    """Hands out poisoned tensors between poisoned margins, and remembers them for each thread."""

    def __init__(self) -> None:
        self._outputs: list[Tensor] = []
        self._inputs: list[tuple[Tensor, Tensor]] = []

    def allocator(self, device: torch.device) -> Allocate:
        def allocate(shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
            block = _poisoned(TensorInfo(shape, strides, dtype).span * dtype.itemsize, device)
            self._outputs.append(block)
            return _inside(block, 0, shape, strides, dtype)

        return allocate

    def copy_of(self, x: Tensor, device: torch.device, writable: bool = False) -> Tensor:
        """Copy `x` to `device` with its whole storage, so its strides, alignment and gaps stay."""
        storage = torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
        block = _poisoned(storage.numel(), device)
        block[_MARGIN:-_MARGIN] = storage
        if writable:
            self._outputs.append(block)
        else:
            self._inputs.append((block, block.clone()))
        return _inside(block, int(x.storage_offset()), tuple(x.shape), x.stride(), x.dtype)

    def damage(self) -> str | None:
        """Say what has been wrongly written since this was last called, or return None."""
        outputs, inputs = self._outputs, self._inputs
        self._outputs, self._inputs = [], []
        if not all(torch.equal(now, before) for now, before in inputs):
            return "an input, or the memory beside it, was changed"
        margins = [margin for block in outputs for margin in (block[:_MARGIN], block[-_MARGIN:])]
        if margins and not bool((torch.cat(margins) == POISON).all()):
            return "memory outside an output was written"
        return None


def _poisoned(nbytes: int, device: torch.device) -> Tensor:
    return torch.full((nbytes + 2 * _MARGIN,), POISON, dtype=torch.uint8, device=device)


def _inside(block: Tensor, offset: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    start = _MARGIN // dtype.itemsize + offset
    empty = torch.empty(0, dtype=dtype, device=block.device)
    return empty.set_(block.untyped_storage(), start, shape, strides)
