"""The autograd Function, which carries out a contract's gradient rule."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from opkiln.core import torch_private
from opkiln.core.contract import Backward, Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.registry import preferably
from opkiln.core.signature import Arguments, as_tuple
from opkiln.dispatch import native, subclasses


def refuse_forward_mode(op: Operator, tensors: Arguments) -> None:
    """Without this a tangent would be dropped, and the derivative would silently be zero."""
    if torch_private.forward_ad_level < 0:
        return
    if any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        raise OpkilnError(f"{op.base}: forward-mode differentiation is not supported; use backward")


class Recorder(NamedTuple):
    """Enters calls of one kind in the autograd graph, once they have given their results."""

    apply: Callable[..., Any]  # takes (this, result, scalars, the tensors' shapes), and the tensors
    op: Operator
    options: Arguments
    backend: str | None
    variant: str | None
    is_direct: bool  # A caller of torch.ops may hold on to every output.
    dtypes: Arguments
    saved: tuple[int, ...]  # places among the inputs and then the outputs, or -1 for None

    @staticmethod
    def of(op: Operator, tensors: Arguments, result: Any, *choices: Any) -> "Recorder":
        """`choices` are the call's options, backend and variant, and whether it is direct."""
        places = tuple(range(len(tensors) + len(as_tuple(result))))
        saved = op.saved(places[: len(tensors)], places[len(tensors) :])
        if op.gradient and op.gradient.spares:
            needed = tuple(t is not None and t.requires_grad for t in tensors)
            spared = {
                *map(op.signature.tensor_names.index, op.gradient.spares(needed, *choices[0]))
            }
            saved = tuple(-1 if at in spared else at for at in saved)
        dtypes = tuple(None if t is None else t.dtype for t in tensors)
        apply = _applier(op, torch_private.are_transforms_active())
        return Recorder._make((apply, op, *choices, dtypes, saved))

    def record(self, result: Any, tensors: Arguments, scalars: Arguments) -> Any:
        shapes = tuple(None if t is None else tuple(t.shape) for t in tensors)
        return self.apply((self, result, scalars, shapes), *tensors)


@functools.cache
def _applier(op: Operator, is_transformed: bool) -> Callable[..., Any]:
    """Make a Function for each operator, so that graphs and profiles show its name."""
    name = "Opkiln" + op.base.title().replace("_", "")
    base: Any = torch_private.SingleLevelFunction if is_transformed else torch.autograd.Function
    forward = _forward_with_input if op.gradient and op.gradient.passes_input_on else _forward
    passes = {"forward": staticmethod(forward), "backward": staticmethod(_backward)}
    function: Any = type(name, (base,), passes)
    # This skips what `Function.apply` does for torch.func, which library.py sees to.
    return super(base, function).apply


def _forward(ctx: Any, call: Arguments, *tensors: Any) -> Any:
    recorder, result, scalars, shapes = call
    ctx.call = recorder, scalars, shapes
    ctx.set_materialize_grads(False)
    if type(result) is list:
        result = tuple(result)
    if recorder.saved:
        tensors += (*result, None) if type(result) is tuple else (result, None)
        ctx.save_for_backward(*map(tensors.__getitem__, recorder.saved))
    return result


def _forward_with_input(ctx: Any, call: Arguments, *tensors: Any) -> Arguments:
    return (*as_tuple(_forward(ctx, call, *tensors)), tensors[0])


def _backward(ctx: Any, *grads: Any) -> Any:
    (_, op, options, backend, variant, is_direct, dtypes, _), scalars, shapes = ctx.call
    if op.gradient is None:
        raise OpkilnError(
            f"{op.base}: has no gradient of its own, so double backward is not supported"
        )
    needed = ctx.needs_input_grad[1:]
    if grads[0] is None and all(grad is None for grad in grads):
        return (None,) * (1 + len(needed))
    variant = variant and preferably(variant)

    def run(op: Operator, *arguments: Any, spare: Any = None) -> Any:
        # Compiled autograd may trace this, and cannot trace the native executor.
        call = native.slowly["call"] if is_dynamo_compiling() else native.call
        out = spare.detach() if spare is not None and is_direct and _is_last_use(grads) else None
        return call(op, *op.signature.split(arguments), backend, variant, out)

    context = Backward(run, grads, ctx.saved_tensors, shapes, dtypes, needed, scalars + options)
    return (None, *op.gradient.rule(context))


def _is_last_use(grads: Arguments) -> bool:
    """Tell whether this is an ordinary backward pass, after which the saved tensors are freed."""
    if is_dynamo_compiling() or torch.is_grad_enabled() or torch_private.is_graph_retained():
        return False
    return all(grad is None or subclasses.is_plain(grad) for grad in grads)
