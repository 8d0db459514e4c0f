"""Call a kernel as an operator is called, with its gradient kernel as the backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Operator
from opkiln.core.signature import Arguments
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch.direct import infos
from opkiln.dispatch.planning import describe
from opkiln.sim.report import KernelFault
from opkiln.workbench.user_code.guests.phi.matching import Match, Origin


@dataclass(frozen=True)
class Bound:
    """A kernel, with where each of its arguments comes from. `run` is called as a `Kernel` is."""

    run: Callable[..., list[Tensor]]
    match: Match


def as_operator(op: Operator, forward: Bound, backward: Bound | None) -> Callable[..., Any]:
    signature = op.signature

    def plain(*arguments: Any) -> Any:
        return signature.result(_forward(op, forward, signature.split(arguments)))

    class Function(torch.autograd.Function):
        """It takes the tensors one by one, since autograd does not look inside a list."""

        @staticmethod
        def forward(ctx: Any, scalars: Arguments, options: Arguments, *tensors: Any) -> Any:
            ctx.groups = tensors, scalars, options
            ctx.results = _forward(op, forward, ctx.groups)
            return tuple(result.clone() for result in ctx.results)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> Any:
            assert backward
            return None, None, *_backward(op, backward, ctx.groups, ctx.results, grads)

    def differentiable(*arguments: Any) -> Any:
        tensors, scalars, options = signature.split(arguments)
        if not any(x is not None and x.requires_grad for x in tensors):
            return plain(*arguments)
        return signature.result(Function.apply(scalars, options, *tensors))

    return differentiable if backward else plain


def _forward(op: Operator, kernel: Bound, groups: tuple[Arguments, ...]) -> list[Tensor]:
    tensors, scalars, options = groups
    wanted = _by_result(op, describe(op, infos(tensors), scalars, options))
    return _run(op, kernel, groups, {}, [_listed(each) for each in wanted])


def _backward(
    op: Operator,
    kernel: Bound,
    groups: tuple[Arguments, ...],
    results: Sequence[Tensor],
    grads: Sequence[Tensor],
) -> list[Tensor | None]:
    """Return a gradient for each tensor. As in Paddle, one that is not needed is a null pointer."""
    tensors = groups[0]
    places = op.signature.join(tuple(range(len(tensors))), (), ())
    needed = [at for at, x in enumerate(tensors) if x is not None and x.requires_grad]
    asked = [
        [at for at in _listed(places[origin.at]) if at in needed] if origin.at is not None else []
        for origin in kernel.match.outputs
    ]
    order = [at for group in asked for at in group]
    if missing := set(needed) - set(order):
        name = op.signature.tensor_name(min(missing))
        raise KernelFault(f"{op.base}_grad has no output for the gradient of {name}")
    known: dict[str, Sequence[Any]] = {
        "result": _by_result(op, results),
        "gradient": _by_result(op, grads),
    }
    wanted = [infos(tuple(tensors[at] for at in group)) for group in asked]
    gradients = dict(zip(order, _run(op, kernel, groups, known, wanted), strict=True))
    return [gradients.get(at) for at in range(len(tensors))]


def _run(
    op: Operator,
    kernel: Bound,
    groups: tuple[Arguments, ...],
    known: dict[str, Sequence[Any]],
    wanted: Sequence[Sequence[TensorInfo]],
) -> list[Tensor]:
    known = {**known, "argument": op.signature.join(*groups)}

    def value(origin: Origin) -> Any:
        return origin.at if origin.group == "default" else known[origin.group][origin.at]

    inputs = [
        [x.detach().contiguous().resolve_conj() for x in _listed(value(origin))]
        for origin in kernel.match.inputs
    ]
    attributes = list(map(value, kernel.match.attributes))
    return kernel.run(_key(op, groups[0]), inputs, attributes, wanted)


def _key(op: Operator, tensors: Arguments) -> torch.dtype:
    """Return the dtype that picks the kernel: that of the first tensor that is no mask or index."""
    present = [(op.signature.tensor_name(at), x) for at, x in enumerate(tensors) if x is not None]
    return next((x for name, x in present if name not in op.own_dtypes), present[0][1]).dtype


def _by_result(op: Operator, flat: Sequence[Any]) -> list[Any]:
    return [list(flat)] if op.signature.returns == ("Tensor[]",) else list(flat)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
