"""The autograd Functions, which carry out a contract's gradient rule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from opkiln.core.contract import Backward, Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.registry import preferably
from opkiln.core.signature import Arguments, as_tuple


class Request(NamedTuple):
    """A call without its tensors, and how to run things from inside a Function."""

    op: Operator
    scalars: Arguments
    options: Arguments
    backend: str | None
    variant: str | None
    forward: Callable[["Request", Arguments], Any]
    run: Callable[[Operator, Arguments, str | None, str | None], Any]  # for the gradient rule


def apply(request: Request, tensors: Arguments) -> Any:
    return _function(request.op, _Eager).apply(request, *tensors)


def apply_transformed(request: Request, tensors: Arguments) -> Any:
    # A closure, because torch.func would take a tuple apart.
    return _function(request.op, _Transformed).apply(lambda: request, *tensors)


def refuse_forward_mode(op: Operator, tensors: Arguments) -> None:
    """Without this a tangent would be dropped, and the derivative would silently be zero."""
    if forward_ad._current_level < 0:
        return
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise _no_forward_mode(op)


def _no_forward_mode(op: Operator) -> OpkilnError:
    return OpkilnError(f"{op.base}: forward-mode differentiation is not supported; use backward")


@functools.cache
def _function(op: Operator, base: type[Any]) -> Any:
    """Make a subclass for each operator, so that graphs and profiles show its name."""
    return type("Opkiln" + op.base.title().replace("_", ""), (base,), {})


def _run_forward(request: Request, tensors: Arguments) -> Any:
    result = request.forward(request, tensors)
    return tuple(result) if isinstance(result, list) else result


def _save(ctx: Any, request: Request, tensors: Arguments, result: Any) -> None:
    ctx.request = request
    ctx.shapes = [None if t is None else tuple(t.shape) for t in tensors]
    ctx.dtypes = [None if t is None else t.dtype for t in tensors]
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*request.op.saved(tensors, as_tuple(result)))


def _backward(ctx: Any, grads: Arguments, saved: Arguments) -> Arguments:
    request: Request = ctx.request
    if request.op.gradient is None:
        raise OpkilnError(
            f"{request.op.base}: has no gradient of its own, so double backward is not supported"
        )
    if all(grad is None for grad in grads):
        return (None,) * len(ctx.needs_input_grad)
    variant = preferably(request.variant)
    context = Backward(
        run=lambda op, *arguments: request.run(op, arguments, request.backend, variant),
        grads=grads,
        saved=saved,
        shapes=tuple(ctx.shapes),
        dtypes=tuple(ctx.dtypes),
        needed=tuple(ctx.needs_input_grad[1:]),
        attributes=request.scalars + request.options,
    )
    return (None, *request.op.gradient.rule(context))


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, request: Request, *tensors: Any) -> Any:
        result = _run_forward(request, tensors)
        _save(ctx, request, tensors, result)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _backward(ctx, grads, ctx.saved_tensors)


class _Transformed(torch.autograd.Function):
    @staticmethod
    def forward(request: Callable[[], Request], *tensors: Any) -> Any:
        return _run_forward(request(), tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Arguments, output: Any) -> None:
        _save(ctx, inputs[0](), inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        # The function that `vjp` returns runs after its transform has ended.
        unwrap = torch._C._functorch.unwrap_if_dead
        return _backward(
            ctx, grads, tuple(t if t is None else unwrap(t) for t in ctx.saved_tensors)
        )

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _no_forward_mode(ctx.request.op)

    @staticmethod
    def vmap(info: Any, dims: Any, get_request: Callable[[], Request], *tensors: Any) -> Any:
        """One call for each item of the batch: right for every operator, and not fast."""
        request = get_request()
        if info.batch_size == 0:
            raise OpkilnError(f"{request.op.base}: vmap needs a batch of at least one item")
        results = []
        for item in range(info.batch_size):
            pairs = zip(tensors, dims[1:], strict=True)
            picked = tuple(t if dim is None else t.select(dim, item) for t, dim in pairs)
            arguments = request.op.signature.join(picked, request.scalars, request.options)
            results.append(request.run(request.op, arguments, request.backend, request.variant))
        if isinstance(results[0], torch.Tensor):
            return torch.stack(results), 0
        return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
