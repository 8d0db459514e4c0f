"""The one place that chooses how a call goes in.

1. A direct launch: plain tensors, and nothing watching.
2. A ctx-style `autograd.Function`, when a gradient is needed.
3. A `setup_context` Function, under `torch.func`. It costs several times as much.
4. `torch.ops.opkiln.*`, for whatever needs to see the call: compilers, modes and subclasses.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from opkiln.backends import resolve_backend
from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import ALIGNMENT
from opkiln.dispatch import autograd, foreign
from opkiln.dispatch.direct import launch, launch_into, shortcuts
from opkiln.dispatch.planning import check_out, check_types, common_device

_UNNAMED = contextlib.nullcontext()


def call(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    out: Any = None,
) -> Any:
    """The hot path of the whole library: each thing read here shows in the host cost."""
    if (
        out is not None
        or is_dynamo_compiling()
        or _is_torch_function_mode_enabled()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    ):
        return _route(op, tensors, scalars, options, backend, variant, out, None)
    try:
        key = (op, backend, variant, options, tensors[0].numel())
        for value in scalars + options:
            key += (type(value),)  # type: ignore[assignment]
        known = shortcuts.get(key, ())
    except (AttributeError, LookupError, RuntimeError, TypeError):  # the full route will say why
        return _route(op, tensors, scalars, options, backend, variant, out, None)
    for matches, requires_grad, ready in known:
        if matches(*tensors) and not (requires_grad and is_grad_enabled()):
            addresses = []
            for tensor in tensors:
                address = tensor.data_ptr()
                if address % ALIGNMENT or not address:
                    break
                addresses.append(address)
            else:
                return ready(addresses, scalars)
    return _route(op, tensors, scalars, options, backend, variant, out, key)


def run(op: Operator, arguments: Arguments, backend: str | None, variant: str | None) -> Any:
    """`call`, with the arguments in schema order."""
    return call(op, *op.signature.split(arguments), backend, variant)


def _route(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    out: Any,
    short_key: tuple[Any, ...] | None,
) -> Any:
    if tensors and type(tensors[0]) is not Tensor and foreign.is_foreign(tensors[0]):
        return foreign.through_tensors(
            op.base,
            lambda own, into: call(op, own, scalars, options, backend, variant, into),
            tensors,
            out,
        )
    outs = () if out is None else _checked_outs(op, out)
    if op.takes_cpu_scalars:
        tensors = _on_one_device(tensors)
    plain, needs_grad = True, False
    for tensor in tensors + outs:
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            check_types(op, tensors, scalars, options)
            plain = plain and tensor is None
        needs_grad = needs_grad or (tensor is not None and tensor.requires_grad)
    needs_grad = needs_grad and is_grad_enabled()
    if outs and needs_grad:
        raise OpkilnError(
            f"{op.base}: out= cannot be used when a gradient is needed; "
            "leave it out, or call under torch.no_grad()"
        )

    if is_dynamo_compiling():
        result = _through_torch_ops(op, tensors, scalars, options, backend, variant)
    elif _are_functorch_transforms_active():
        check_types(op, tensors, scalars, options)
        request = autograd.Request(op, scalars, options, backend, variant, _forward, run)
        result = autograd.apply_transformed(request, tensors)
    elif not plain or _is_watched(op):
        check_types(op, tensors, scalars, options)
        if (device := common_device(op, tensors + outs)).type != "meta":
            resolve_backend(backend, device, op.base)
        result = _through_torch_ops(op, tensors, scalars, options, backend, variant)
    else:
        autograd.refuse_forward_mode(op, tensors + outs)
        if needs_grad:
            request = autograd.Request(op, scalars, options, backend, variant, _forward, run)
            return autograd.apply(request, tensors)
        is_profiled = profiler._is_profiler_enabled
        with _RecordFunctionFast(f"opkiln::{op.base}") if is_profiled else _UNNAMED:
            if not outs:
                return launch(op, tensors, scalars, options, backend, variant, short_key=short_key)
            launch_into(op, tensors, scalars, options, backend, variant, outs)
        return out
    if not outs:
        return result
    # Whatever is watching must see the write, so here out= is a result and then a copy.
    check_out(op, outs, as_tuple(result))
    for destination, value in zip(outs, as_tuple(result), strict=True):
        destination.copy_(value)
    return out


def _on_one_device(tensors: Arguments) -> Arguments:
    """As in PyTorch, a 0-d tensor on the CPU may join tensors that are anywhere."""
    away = [t.device for t in tensors if isinstance(t, Tensor) and not t.is_cpu]
    return tuple(
        t.to(away[0]) if away and isinstance(t, Tensor) and t.is_cpu and t.dim() == 0 else t
        for t in tensors
    )


def _is_watched(op: Operator) -> bool:
    return bool(
        _is_torch_function_mode_enabled()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or (op.autocast and torch._C._is_any_autocast_enabled())
    )


def _forward(request: autograd.Request, tensors: Arguments) -> Any:
    op, scalars, options, backend, variant = request[:5]
    return call(op, tensors, scalars, options, backend, variant)


def _checked_outs(op: Operator, out: Any) -> Arguments:
    outs = as_tuple(out)
    if not outs or not all(isinstance(tensor, Tensor) for tensor in outs):
        raise OpkilnError(f"{op.base}: out= must be a torch.Tensor, got {type(out).__name__}")
    return outs


def _through_torch_ops(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
) -> Any:
    function = getattr(getattr(torch.ops.opkiln, op.base), op.overload)
    return function(*op.signature.join(tensors, scalars, options), backend=backend, variant=variant)
