"""`torch.ops.opkiln.*`: each operator's schema, and its kernels for PyTorch's dispatcher."""

import contextlib
from functools import partial
from typing import Any

import torch

from opkiln.core import torch_private
from opkiln.core.contract import Operator
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import autocast, autograd, native, subclasses
from opkiln.dispatch.batching import run_batched
from opkiln.dispatch.planning import common_device, describe

_library = torch.library.Library("opkiln", "DEF")


def define(op: Operator) -> None:
    keywords = ", *, str? backend=None, str? variant=None) -> "
    schema = op.name + op.schema.replace(") -> ", keywords)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(op.name, partial(_real, op), "CompositeExplicitAutograd")
    _library.impl(op.name, partial(_with_autograd, op), "Autograd")
    for device in autocast.devices_of(op):
        _library.impl(op.name, partial(_with_casts, op, device), f"Autocast{device.upper()}")
    torch.library.register_fake(f"opkiln::{op.name}", partial(_fake, op), lib=_library)
    torch.library.register_vmap(f"opkiln::{op.name}", partial(_batched, op), lib=_library)


def through_torch_ops(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None = None,
    variant: str | None = None,
) -> Any:
    function = getattr(getattr(torch.ops.opkiln, op.base), op.overload)
    return function(*op.signature.join(tensors, scalars, options), backend=backend, variant=variant)


def _real(
    op: Operator, *arguments: Any, backend: str | None = None, variant: str | None = None
) -> Any:
    tensors, scalars, options = op.signature.split(arguments)
    subclasses.refuse_to_read(op, tensors)
    result = native.launch(op, tensors, scalars, options, backend, variant, None)
    return op.signature.result(as_tuple(result))


def _fake(op: Operator, *arguments: Any, **_: Any) -> Any:
    tensors, scalars, options = op.signature.split(arguments)
    device = common_device(op, tensors)
    inputs = tuple(None if t is None else TensorInfo.of(t) for t in tensors)
    outputs = [
        torch.empty_strided(info.shape, info.strides, dtype=info.dtype, device=device)
        for info in describe(op, inputs, scalars, options)
    ]
    return op.signature.result(outputs)


def _with_autograd(
    op: Operator, *arguments: Any, backend: str | None = None, variant: str | None = None
) -> Any:
    tensors, scalars, options = op.signature.split(arguments)
    autograd.refuse_forward_mode(op, tensors)
    with torch_private.below_autograd():
        result = through_torch_ops(op, tensors, scalars, options, backend, variant)
    if not (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)):
        return result
    # Each level of torch.func comes here in turn, and records the call for itself alone.
    is_transformed = torch_private.are_transforms_active()
    with torch_private.single_level_functions() if is_transformed else contextlib.nullcontext():
        recorder = autograd.Recorder.of(op, tensors, result, options, backend, variant, False)
        recorded = recorder.record(result, tensors, scalars)
    return op.signature.result(as_tuple(recorded)[: len(as_tuple(result))])


def _with_casts(op: Operator, device: str, *arguments: Any, **choice: Any) -> Any:
    tensors, scalars, options = op.signature.split(arguments)
    return autocast.with_casts(
        op, device, tensors, lambda cast: through_torch_ops(op, cast, scalars, options, **choice)
    )


def _batched(op: Operator, info: Any, dims: Arguments, *arguments: Any, **choice: Any) -> Any:
    call = partial(through_torch_ops, op, **choice)
    return run_batched(op, call, info.batch_size, dims, arguments), 0
