"""Cast a call's tensors as `torch.autocast` casts those of PyTorch's own operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln.core import torch_private
from opkiln.core.contract import Operator
from opkiln.core.signature import Arguments

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


@functools.cache
def devices_of(op: Operator) -> tuple[str, ...]:
    """Return the types of device on which autocast applies to the operator."""
    if op.autocast and op.autocast_as:
        name, has_kernel = f"aten::{op.autocast_as}", torch_private.has_kernel_for
        return tuple(d for d in ("cuda", "cpu") if has_kernel(name, f"Autocast{d.upper()}"))
    return {"float32": ("cuda",), "lower": ("cuda", "cpu")}.get(op.autocast or "", ())


def applies(op: Operator, device: str) -> bool:
    return device in devices_of(op) and torch.is_autocast_enabled(device)


def with_casts(op: Operator, device: str, tensors: Arguments, then: Callable[[Any], Any]) -> Any:
    """Return `then(the tensors, cast)`, which runs with autocast off."""
    dtype = torch.get_autocast_dtype(device) if op.autocast == "lower" else torch.float32
    cast = [
        x.to(dtype=dtype)
        if isinstance(x, Tensor) and x.dtype is not dtype and x.dtype in _ELIGIBLE
        else x
        for x in tensors
    ]
    torch.set_autocast_enabled(device, False)
    try:
        return then(tuple(cast))
    finally:
        torch.set_autocast_enabled(device, True)
