"""`torch.ops.opkiln.*`: each operator's schema, real kernel, fake kernel and autograd kernel."""

from typing import Any

import torch

from opkiln.core.contract import Operator
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import autograd
from opkiln.dispatch.direct import launch
from opkiln.dispatch.planning import common_device, describe
from opkiln.dispatch.routes import run

_library = torch.library.Library("opkiln", "DEF")


def define(op: Operator) -> None:
    signature = op.signature
    keywords = ", *, str? backend=None, str? variant=None) -> "
    schema = op.name + op.schema.replace(") -> ", keywords)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    overload = getattr(getattr(torch.ops.opkiln, op.base), op.overload)

    def real(*arguments: Any, backend: str | None = None, variant: str | None = None) -> Any:
        result = launch(op, *signature.split(arguments), backend, variant)
        return signature.result(as_tuple(result))

    def fake(*arguments: Any, backend: str | None = None, variant: str | None = None) -> Any:
        tensors, scalars, options = signature.split(arguments)
        device = common_device(op, tensors)
        inputs = tuple(None if t is None else TensorInfo.of(t) for t in tensors)
        outputs = [
            torch.empty_strided(info.shape, info.strides, dtype=info.dtype, device=device)
            for info in describe(op, inputs, scalars, options)
        ]
        return signature.result(outputs)

    def below_autograd(request: autograd.Request, tensors: Arguments) -> Any:
        arguments = signature.join(tensors, request.scalars, request.options)
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*arguments, backend=request.backend, variant=request.variant)

    def with_autograd(
        *arguments: Any, backend: str | None = None, variant: str | None = None
    ) -> Any:
        tensors, scalars, options = signature.split(arguments)
        autograd.refuse_forward_mode(op, tensors)
        request = autograd.Request(op, scalars, options, backend, variant, below_autograd, run)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            return signature.result(as_tuple(autograd.apply(request, tensors)))
        return below_autograd(request, tensors)

    _library.impl(op.name, real, "CompositeExplicitAutograd")
    _library.impl(op.name, with_autograd, "Autograd")
    torch.library.register_fake(f"opkiln::{op.name}", fake, lib=_library)
    for device in {"float32": ["cuda"], "lower": ["cuda", "cpu"]}.get(op.autocast or "", []):
        _define_autocast(op, overload, device)


def _define_autocast(op: Operator, overload: Any, device: str) -> None:
    key = f"Autocast{device.upper()}"
    excluded = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    eligible = (torch.float32, torch.float16, torch.bfloat16)

    def with_casts(*arguments: Any, **keywords: Any) -> Any:
        dtype = torch.get_autocast_dtype(device) if op.autocast == "lower" else torch.float32
        cast = [
            value.to(dtype)
            if isinstance(value, torch.Tensor) and value.dtype in eligible
            else value
            for value in arguments
        ]
        with torch._C._ExcludeDispatchKeyGuard(excluded):
            return overload(*cast, **keywords)

    _library.impl(op.name, with_casts, key)
