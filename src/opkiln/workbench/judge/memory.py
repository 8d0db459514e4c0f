"""Keep a solution's buffers between poisoned margins, at the same addresses in every case."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.core.signature import Arguments
from opkiln.sim.device import Allocation, Device
from opkiln.workbench.verify.accuracy import as_bits
from opkiln.workbench.verify.guards import POISON

MARGIN = 1 << 16
_SMALLEST_BLOCK = 1 << 20


def is_blank(output: Tensor, made: Tensor, fill: int | None) -> Tensor:
    """Return a mask of the elements whose bits are as `Memory.place` left them."""
    if fill is None:
        return as_bits(output) == as_bits(made)
    blank = torch.full([output.itemsize], fill, dtype=torch.uint8, device=output.device)
    return as_bits(output) == as_bits(blank.view(output.dtype))


class Memory:
    """With no `margin`, each buffer is a whole allocation, whose ends a simulated GPU knows."""

    def __init__(self, device: torch.device, simulator: Device | None, margin: int) -> None:
        self._device, self._simulator, self._margin = device, simulator, margin
        self._blocks: dict[int, Tensor] = {}
        self._used: dict[int, int] = {}

    def place(
        self, arguments: Arguments, names: Sequence[str], written: Sequence[int], fill: int | None
    ) -> tuple[list[Any], list[Allocation]]:
        """Copy each tensor into its buffer, and return the new arguments and their allocations.

        With `fill`, the outputs are set to that byte instead of being copied.
        """
        placed, buffers = list(arguments), []
        for at, x in enumerate(arguments):
            if not isinstance(x, Tensor):
                continue
            self._used[at] = x.nbytes
            inside = self._block(at, x.nbytes + 2 * self._margin).fill_(POISON)
            inside = inside[self._margin :][: x.nbytes]
            placed[at] = inside.view(x.dtype).view(x.shape)
            if at not in written or fill is None:
                placed[at].copy_(x)
            else:
                inside.fill_(fill)
            holds_values = at not in written or fill != POISON
            buffers.append(Allocation(inside.data_ptr(), x.nbytes, names[at], holds_values))
        return placed, buffers

    def has_clean_margins(self, at: int) -> bool:
        block, margin = self._blocks[at], self._margin
        margins = block[:margin], block[margin + self._used[at] :][:margin]
        return all(bool((each == POISON).all()) for each in margins)

    def _block(self, at: int, nbytes: int) -> Tensor:
        had = len(self._blocks.get(at, ()))
        if had < nbytes or (had > nbytes and not self._margin):
            size = max(nbytes, _SMALLEST_BLOCK) if self._margin else nbytes
            if self._simulator:  # The simulator catches host code that touches its memory.
                array = (ctypes.c_char * size).from_address(self._simulator.reserve(size))
                self._blocks[at] = torch.frombuffer(array, dtype=torch.uint8)
            else:
                self._blocks[at] = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._blocks[at][:nbytes]
