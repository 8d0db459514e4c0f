"""Offer every operator on Paddle tensors, under the same name, with autograd and no copies."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

import opkiln
from opkiln.core import torch_private
from opkiln.core.errors import MissingPackageError, OpkilnError
from opkiln.core.signature import as_tuple

try:
    import paddle
except ModuleNotFoundError as error:
    raise MissingPackageError("opkiln.paddle", "paddlepaddle", "paddle") from error

__all__ = sorted({kernel.op for kernel in opkiln.kernels()} & set(opkiln.__all__))


def _to_torch(x: Any) -> torch.Tensor:
    if x.size == 0:  # An empty tensor may have no memory to share.
        dtype = getattr(torch, str(x.dtype).removeprefix("paddle."))
        device = f"cuda:{x.place.gpu_device_id()}" if x.place.is_gpu_place() else "cpu"
        return torch.empty(tuple(x.shape), dtype=dtype, device=device)
    if any(stride < 0 for stride in x.strides):  # A tensor of PyTorch's cannot run backwards.
        x = x.detach().contiguous()
    return torch.from_dlpack(x.detach())


def _to_paddle(x: torch.Tensor) -> Any:
    return paddle.from_dlpack(x.detach().resolve_conj())


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _each(function: Callable[[Any], Any], result: Any) -> Any:
    return tuple(map(function, result)) if isinstance(result, tuple) else function(result)


class _Recorded(paddle.autograd.PyLayer):  # type: ignore[misc]
    """One node of Paddle's autograd graph, which holds PyTorch's graph of the one call."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], *tensors: Any) -> Any:
        saved: set[int] = set()

        def note(x: torch.Tensor) -> torch.Tensor:
            saved.add(_memory(x))
            return x.detach()

        noting = torch.autograd.graph.saved_tensors_hooks(note, lambda x: x)
        with torch.inference_mode(False), torch.enable_grad(), noting:
            ctx.leaves = [_to_torch(x).requires_grad_(not x.stop_gradient) for x in tensors]
            result = run(*ctx.leaves)
        ctx.result = as_tuple(result)[0]
        outputs = _each(_to_paddle, result)
        if isinstance(outputs, tuple):
            ctx.mark_non_differentiable(*outputs[1:])
        # PyTorch cannot see Paddle write to the memory that they share.
        pairs = zip((*tensors, *as_tuple(outputs)), (*ctx.leaves, *as_tuple(result)), strict=True)
        ctx.watched = [(x.detach(), x.inplace_version) for x, own in pairs if _memory(own) in saved]
        return outputs

    @staticmethod
    def backward(ctx: Any, grad: Any, *_: Any) -> Any:
        if any(x.inplace_version != version for x, version in ctx.watched):
            raise OpkilnError("a tensor that the gradient needs has been changed in place")
        if paddle.is_grad_enabled():
            raise OpkilnError("opkiln.paddle has no double backward; leave out create_graph")
        wanted = [x for x in ctx.leaves if x.requires_grad]
        found = iter(torch.autograd.grad(ctx.result, wanted, _to_torch(grad), retain_graph=True))
        # Paddle adds to a gradient in place, so each must be dense and have memory of its own.
        grads = [_own(next(found), grad) if x.requires_grad else None for x in ctx.leaves]
        return tuple(grads)


def _own(gradient: torch.Tensor, incoming: Any) -> Any:
    """Hand a gradient to Paddle, copying it first unless it is dense and shares no memory."""
    is_view = torch_private.is_view(gradient) or gradient.data_ptr() == incoming.data_ptr()
    if is_view or not gradient.is_contiguous():
        dense = torch.empty_like(gradient, memory_format=torch.contiguous_format)
        gradient = opkiln.copy(gradient, out=dense)
    return _to_paddle(gradient)


def _for_paddle(function: Callable[..., Any]) -> Callable[..., Any]:
    name, signature = function.__name__, inspect.signature(function)
    # Paddle's `recompute` passes every argument by position, so here none is keyword-only.
    named = [p.name for p in signature.parameters.values() if p.kind is p.KEYWORD_ONLY]
    parameters = [
        p.replace(kind=p.POSITIONAL_OR_KEYWORD) if p.name in named else p
        for p in signature.parameters.values()
    ]
    positional = len(parameters) - len(named)

    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if positional < len(arguments) <= len(parameters):
            keywords = dict(**dict(zip(named, arguments[positional:], strict=False)), **keywords)
            arguments = arguments[:positional]
        out = keywords.pop("out", None)
        given: dict[Any, Any] = {**dict(enumerate(arguments)), **keywords}
        tensors = {at: x for at, x in given.items() if isinstance(x, paddle.Tensor)}
        outs = () if out is None else out if isinstance(out, (tuple, list)) else (out,)
        foreign = [x for at, x in given.items() if at not in tensors and hasattr(x, "__dlpack__")]
        for x in (*arguments[:1], *foreign, *outs):
            if not isinstance(x, paddle.Tensor):
                kind = f"{type(x).__module__}.{type(x).__name__}"
                raise OpkilnError(f"{name}: opkiln.paddle takes paddle.Tensor, got {kind}")

        def run(*converted: torch.Tensor, **into: Any) -> Any:
            values = given | dict(zip(tensors, converted, strict=True))
            in_order = [values.pop(at) for at in range(len(arguments))]
            return function(*in_order, **values, **into)

        trainable = (x for x in (*tensors.values(), *outs) if not x.stop_gradient)
        if paddle.is_grad_enabled() and any(
            x.is_floating_point() or x.is_complex() for x in trainable
        ):
            if outs:
                raise OpkilnError(f"{name}: out= cannot be used when a gradient is needed")
            return _Recorded.apply(run, *tensors.values())
        if not outs:
            return _each(_to_paddle, run(*map(_to_torch, tensors.values())))
        if any(stride < 0 for x in outs for stride in x.strides):
            raise OpkilnError(f"{name}: out= must not be a reversed view")
        run(*map(_to_torch, tensors.values()), out=tuple(map(_to_torch, outs)))
        for x in outs:
            x._bump_inplace_version()
        return out

    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return wrapper


globals().update({name: _for_paddle(getattr(opkiln, name)) for name in __all__})
