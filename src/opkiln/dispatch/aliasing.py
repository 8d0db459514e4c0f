"""Whether `out=` may be written without spoiling itself or an input."""

import contextlib
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy
import torch

from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import TensorInfo

_MAX_WORK = 100_000  # bounds the exact test, which is NP-hard; past it, overlap is assumed


def check_outs(
    op: Operator, inputs: Sequence[torch.Tensor | None], outs: Sequence[torch.Tensor]
) -> bool:
    """Raise if they cannot be written. Return whether one is exactly one of the inputs."""
    for tensor in (*inputs, *outs):
        if tensor is not None and (tensor.layout != torch.strided or tensor.is_nested):
            raise OpkilnError(f"{op.base}: out= and the inputs must be dense (strided) tensors")
    in_place = False
    for position, out in enumerate(outs):
        if out.is_neg() or out.is_conj():
            raise OpkilnError(f"{op.base}: out= must not be a lazily conjugated or negated view")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise OpkilnError(f"{op.base}: out= was made in inference mode; write to it there")
        if out.numel() == 0 or out.is_meta:
            continue
        if any(_share_memory(out, other) for other in outs[:position]):
            raise OpkilnError(f"{op.base}: the tensors in out= overlap; they must be separate")
        for index, tensor in enumerate(inputs):
            if tensor is None or not _share_memory(out, tensor):
                continue
            if not (op.in_place and _same_elements(out, tensor)):
                name = op.signature.tensor_name(index)
                allowed = f"{name} itself or separate" if op.in_place else "separate"
                raise OpkilnError(f"{op.base}: out= overlaps {name}; it must be {allowed} from it")
            in_place = True
    return in_place


def _same_elements(a: torch.Tensor, b: torch.Tensor) -> bool:
    return (a.data_ptr(), a.dtype, a.shape) == (b.data_ptr(), b.dtype, b.shape) and all(
        size == 1 or p == q for size, p, q in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def check_own_overlap(op: Operator, out: TensorInfo) -> None:
    """Raise unless each stride steps past all that the smaller ones reach."""
    reach = 0
    for stride, size in sorted(zip(out.strides, out.shape, strict=True)):
        if size > 1 and stride <= reach and out.numel:
            raise OpkilnError(
                f"{op.base}: elements of out= overlap each other (shape {out.shape}, "
                f"strides {out.strides}); pass a tensor with memory for each element"
            )
        reach += stride * (size - 1)


def _share_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    if b.numel() == 0 or _end(a) <= b.data_ptr() or _end(b) <= a.data_ptr():
        return False
    if a is not b:
        with contextlib.suppress(numpy.exceptions.TooHardError):
            work: Any = _MAX_WORK
            return numpy.shares_memory(_addresses(a), _addresses(b), max_work=work)
    return True


def _end(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.data_ptr() + tensor.nbytes
    return tensor.data_ptr() + TensorInfo.of(tensor).span * tensor.itemsize


def _addresses(tensor: torch.Tensor) -> Any:
    """Make an array over the same addresses, for NumPy's solver. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))
