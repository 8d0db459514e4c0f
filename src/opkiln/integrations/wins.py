"""These rules say where our kernels beat eager PyTorch by more than interception costs.

The CPU's rules come from a two-core AVX2 machine and the GPU's from an H100 and an H200. A rule
returns why PyTorch should keep a call, or None. No other device has been measured.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln.backends.cuda.limits import has_weak_tensor_cores
from opkiln.core import torch_private
from opkiln.core.tuning import Hardware

# A module's calls are not intercepted if its floating-point input is smaller than this.
SMALLEST_ON_CPU, SMALLEST_ON_GPU = 2**13, 2**19

_MEASURED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# Below this, a GPU finishes before the host has made the next call, and the host's cost decides.
_GPU_BOUND = 2**22
_TOO_SMALL, _NO_FASTER = "too small to gain", "PyTorch is as fast"


def why_not(op: str, x: Tensor, *rest: Any) -> str | None:
    """Say why PyTorch should keep this call of our function `op`, or return None."""
    if not (x.is_cpu or (x.is_cuda and _is_hopper(x.device))):
        return "this device has not been measured"
    if x.dtype not in _MEASURED_DTYPES:
        return "this dtype has not been measured"
    wanted = (each.requires_grad for each in (x, *rest) if isinstance(each, Tensor))
    return _RULES[op](torch.is_grad_enabled() and any(wanted), x, *rest)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    """Tell whether this is a Hopper like those that were measured."""
    facts = torch.cuda.get_device_properties(device)
    target = Hardware("cuda", 10 * facts.major + facts.minor, name=facts.name)
    return target.arch == 90 and not has_weak_tensor_cores(target)


@functools.cache
def _cpu_has_only_avx2() -> bool:
    """Tell whether the CPU lacks AVX-512 and 16-bit instructions.

    With those, PyTorch has other matmul kernels, which ours are not known to beat.
    """
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and not (
        torch.backends.mkldnn.is_available() and torch_private.has_bfloat16_units()
    )


def _by_size(x: Tensor, on_cpu: int) -> str | None:
    if x.numel() < (on_cpu if x.is_cpu else _GPU_BOUND):
        return _TOO_SMALL
    return None if x.is_contiguous() else "the input is not contiguous"


def _silu(trains: bool, x: Tensor) -> str | None:
    return _by_size(x, 2**19 if trains else 2**17) if x.is_cpu else _NO_FASTER


def _sigmoid(trains: bool, x: Tensor) -> str | None:
    return _by_size(x, 2**17) if x.is_cpu and not trains else _NO_FASTER


def _swiglu(trains: bool, gate: Tensor, up: Tensor) -> str | None:
    least = (2**16 if trains else 2**13) if gate.is_cpu else _GPU_BOUND
    return _TOO_SMALL if gate.numel() < least else None


def _softmax(trains: bool, x: Tensor, dim: int) -> str | None:
    if small := _by_size(x, 2**19 if trains else 2**17):
        return small
    # PyTorch's GPU kernel for rows of up to 1024 holds them in registers, as ours does.
    return None if x.shape[dim] >= (128 if x.is_cpu else 2048) else _NO_FASTER


def _rms_norm(trains: bool, x: Tensor, weight: Tensor, eps: float) -> str | None:
    """This rule is for a module that spells the formula out in several of PyTorch's operators."""
    if torch.is_autocast_enabled(x.device.type):
        return "autocast is on"
    if weight.dtype != x.dtype:
        return "the weight has another dtype than the input"
    if x.shape[-1] < 512 or x.shape[-1] > 8192 or x.shape[-1] % 8:
        return "only rows of 512 to 8192, in multiples of 8, have been measured"
    return _by_size(x, 2**15)


def against_pytorchs_rms_norm(x: Tensor, weight: Tensor) -> str | None:
    """Apply the extra conditions for `F.rms_norm`, which is faster than the spelled-out formula."""
    if not x.is_cpu:
        return "PyTorch fuses it on this device"
    if torch.is_grad_enabled() and weight.requires_grad and not x.requires_grad:
        return _NO_FASTER
    return _by_size(x, 2**18)


def _cumsum(trains: bool, x: Tensor, dim: int) -> str | None:
    if small := _by_size(x, 2**17):
        return small
    return None if x.dtype == torch.float32 and x.stride(dim) == 1 else _NO_FASTER


def _max_pool2d(trains: bool, x: Tensor, kernel_size: Any, *_: Any) -> str | None:
    if x.numel() < (2**15 if x.is_cpu else _GPU_BOUND) or x.shape[-1] < 8:
        return _TOO_SMALL
    if max(kernel_size if isinstance(kernel_size, (tuple, list)) else (kernel_size,)) > 3:
        return "only windows of up to 3 x 3 have been measured to gain"
    if x.is_contiguous():
        return None
    is_channels_last = x.is_contiguous(memory_format=torch.channels_last)
    return None if is_channels_last and not (x.is_cpu and trains) else _NO_FASTER


def _product(x: Tensor, rows: int, columns: int, batch: int = 1) -> str | None:
    if torch.is_autocast_enabled(x.device.type):
        return "autocast is on"
    work = batch * rows * columns * x.shape[-1]
    if x.is_cpu:
        if x.dtype != torch.bfloat16 or not _cpu_has_only_avx2():
            return _NO_FASTER
        return _TOO_SMALL if rows < 16 or work < 2**24 else None
    if x.dtype != torch.float32 or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return _NO_FASTER
    return _TOO_SMALL if min(rows, columns, x.shape[-1]) < 512 or work < 2**31 else None


def _linear(trains: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    return _product(x, math.prod(x.shape[:-1]), weight.shape[0])


def _matmul(trains: bool, a: Tensor, b: Tensor) -> str | None:
    if b.dim() == 2:
        return _product(a, math.prod(a.shape[:-1]), b.shape[1])
    return "only a product with one matrix has been measured"


def _attention_on_gpu(trains: bool, q: Tensor, k: Tensor, mask: Tensor | None) -> str | None:
    if q.numel() < _GPU_BOUND or min(q.shape[-2], k.shape[-2]) < 512:
        return _TOO_SMALL
    if mask is not None or q.dim() != 4 or q.shape[-1] not in (64, 128):
        return "only heads of 64 and 128 with no mask have been measured to gain"
    if q.dtype == torch.float32:
        return None
    # In 16 bits the forward pass is level with cuDNN's, and the gradient is ahead at a head of 64.
    gains = trains and q.shape[-1] == 64 and k.shape[-2] >= 2048
    return None if gains and not torch.are_deterministic_algorithms_enabled() else _NO_FASTER


def _attention(trains: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    if q.is_cpu and not _cpu_has_only_avx2():
        return "this device has not been measured"
    if torch.is_autocast_enabled(q.device.type):
        return "autocast is on"
    if q.is_cuda:
        return _attention_on_gpu(trains, q, k, mask)
    if q.shape[-2] < 128 or q.numel() * k.shape[-2] < 2**25:
        return _TOO_SMALL
    return None if mask is None and q.dim() == 4 and q.shape[-1] in (64, 128) else _NO_FASTER


_RULES: dict[str, Callable[..., str | None]] = {
    "attention": _attention,
    "cumsum": _cumsum,
    "linear": _linear,
    "matmul": _matmul,
    "max_pool2d": _max_pool2d,
    "rms_norm": _rms_norm,
    "sigmoid": _sigmoid,
    "silu": _silu,
    "softmax": _softmax,
    "swiglu": _swiglu,
}
