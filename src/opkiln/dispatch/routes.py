"""The one place that chooses how a call goes in.

1. A direct launch: plain tensors, and nothing watching.
2. Casts and then another call, under autocast.
3. A direct launch that is then recorded for autograd, when a gradient is needed.
4. `torch.ops.opkiln.*`, for whatever needs to see the call: compilers, torch.func and modes.
5. The operator in plain PyTorch, for a tensor subclass that redefines PyTorch's functions.

The native executor remembers the first three choices, and repeats them without coming here.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from opkiln.backends import resolve_backend
from opkiln.core import torch_private
from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.signature import Arguments, as_tuple
from opkiln.dispatch import autocast, autograd, foreign, native, subclasses
from opkiln.dispatch.direct import launch
from opkiln.dispatch.library import through_torch_ops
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
    """Run an operator. This is the hot path of the whole library, so every line here shows."""
    if is_dynamo_compiling():
        return _route(op, tensors, scalars, options, backend, variant, out)
    return native.call(op, tensors, scalars, options, backend, variant, out)


def run(op: Operator, arguments: Arguments, backend: str | None, variant: str | None) -> Any:
    """Do as `call`, with the arguments in schema order."""
    return call(op, *op.signature.split(arguments), backend, variant)


def _route(
    op: Operator,
    given: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    out: Any,
) -> Any:
    if given and type(given[0]) is not Tensor and foreign.is_foreign(given[0]):
        return foreign.through_tensors(
            op.base,
            lambda own, into: call(op, own, scalars, options, backend, variant, into),
            given,
            out,
        )
    outs = () if out is None else _checked_outs(op, out)
    tensors = _on_one_device(given) if op.takes_cpu_scalars else given
    present = [tensor for tensor in tensors + outs if tensor is not None]
    if len(present) < len(tensors) or any(type(t) not in (Tensor, Parameter) for t in present):
        check_types(op, tensors, scalars, options)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in present)
    if outs and needs_grad:
        raise OpkilnError(
            f"{op.base}: out= cannot be used when a gradient is needed; "
            "leave it out, or call under torch.no_grad()"
        )
    arguments = (op, tensors, scalars, options, backend, variant, out)
    if is_dynamo_compiling() or _is_watched() or not all(map(subclasses.is_plain, present)):
        return _in_plain_sight(*arguments)

    autograd.refuse_forward_mode(op, tuple(present))
    if op.autocast and present and autocast.applies(op, present[0].device.type):
        result = _with_casts(*arguments)
        native.learn(arguments, True, _with_casts)
        return result
    is_profiled = torch_private.is_profiling
    with torch_private.RecordFunction(f"opkiln::{op.base}") if is_profiled else _UNNAMED:
        return launch(*arguments, needs_grad=needs_grad, is_routed=True)


native.serve_with(call=_route)


def _with_casts(op: Operator, tensors: Arguments, *rest: Any) -> Any:
    device = "cuda" if tensors[0].is_cuda else "cpu"
    return autocast.with_casts(op, device, tensors, lambda cast: native.call(op, cast, *rest))


def _in_plain_sight(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    out: Any,
) -> Any:
    """Make the call through PyTorch, so that whatever is watching sees it."""
    outs = () if out is None else as_tuple(out)
    if not is_dynamo_compiling():
        check_types(op, tensors, scalars, options)
        if (device := common_device(op, tensors + outs)).type != "meta":
            resolve_backend(backend, device, op.base)
    is_free = backend is None and variant is None
    if is_free and op.reference and any(map(subclasses.has_own_meaning, tensors)):
        result = op.reference(*op.signature.join(tensors, scalars, options))
    else:
        result = through_torch_ops(op, tensors, scalars, options, backend, variant)
    if not outs:
        return result
    # The write must be seen too, so here out= is a result and then a copy.
    check_out(op, outs, as_tuple(result))
    for destination, value in zip(outs, as_tuple(result), strict=True):
        destination.copy_(value)
    return out


def _on_one_device(tensors: Arguments) -> Arguments:
    """As in PyTorch, a 0-d tensor on the CPU may join tensors that are anywhere."""
    away = [t for t in tensors if isinstance(t, Tensor) and not t.is_cpu]
    if len(away) in (0, len(tensors)):
        return tensors
    return tuple(
        t.to(away[0].device) if isinstance(t, Tensor) and t.is_cpu and t.dim() == 0 else t
        for t in tensors
    )


def _is_watched() -> bool:
    return bool(
        torch_private.is_torch_function_mode_enabled()
        or torch_private.dispatch_modes()
        or torch_private.is_jit_tracing()
        or torch_private.are_transforms_active()
    )


def _checked_outs(op: Operator, out: Any) -> Arguments:
    outs = as_tuple(out)
    if not outs or not all(isinstance(tensor, Tensor) for tensor in outs):
        raise OpkilnError(f"{op.base}: out= must be a torch.Tensor, got {type(out).__name__}")
    return outs
