"""Find the least time that a call can take, from its bytes and flops and the device's rates."""

import functools

import torch
from torch import Tensor

from opkiln.core.contract import Operator
from opkiln.core.dtypes import widened
from opkiln.core.signature import Arguments
from opkiln.workbench.measure.timing import measure
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import Expected

_GPU_COPY_BYTES = 2**30


def cost(
    op: Operator, arguments: Arguments, outputs: list[Expected], backward: bool
) -> tuple[int, int]:
    """Return the bytes that a call must move, which is each tensor once, and its flops."""
    inputs: list[Tensor] = oracle.tensors_of(op, arguments)
    read = tuple(0 if x is None else x.nbytes for x in op.signature.split(arguments)[0])
    written = tuple(each.value.numel() * each.dtype.itemsize for each in outputs)
    nbytes = sum(read + written)
    if backward:
        nbytes += sum(op.saved(read, written))
    largest = max(x.numel() for x in (*inputs, *(each.value for each in outputs)))
    usual = nbytes, op.flops_per_element * largest
    return op.cost(backward, *arguments) or usual if op.cost else usual


def rates(
    op: Operator, dtype: torch.dtype, nbytes: int, device: torch.device
) -> tuple[float, float]:
    # A CPU workload is timed warm, so its limit is a copy that fits the same caches.
    copied = nbytes if device.type == "cpu" else _GPU_COPY_BYTES
    arithmetic = dtype if op.uses_tensor_cores else torch.float32
    return copy_rate(device, copied), flop_rate(device, arithmetic)


@functools.cache
def copy_rate(device: torch.device, nbytes: int) -> float:
    """Return the bytes that PyTorch's copy reads plus writes in a second, for `nbytes` in all."""
    source = torch.randn(max(1, nbytes // 8), device=device)
    destination = torch.zeros_like(source)
    return 2 * source.nbytes / measure([lambda: destination.copy_(source)], device)[0].median * 1e6


@functools.cache
def flop_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the flops that PyTorch's matmul does in a second. A CPU does 16 bits in float32."""
    n, dtype = (1024, widened(dtype)) if device.type == "cpu" else (4096, dtype)
    a = torch.randn(n, n, device=device, dtype=dtype)
    return 2 * n**3 / measure([lambda: a @ a], device)[0].median * 1e6
