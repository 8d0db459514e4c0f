"""The direct launch: build a key, find the plan, allocate, run. Every route ends here.

`launch` is the hot path of the whole library, and each attribute it reads shows in the host cost.
"""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from opkiln.backends import resolve_backend, runtime_for
from opkiln.backends.runtime import Allocate, Run, allocate_on
from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Plan
from opkiln.core.signature import Arguments
from opkiln.core.tensors import ALIGNMENT, Shape, TensorInfo, dense
from opkiln.dispatch.overlap import check_overlap
from opkiln.dispatch.planning import check_types, common_device, describe, make_plan

MAX_PLANS = 4096


class _Ready(NamedTuple):
    """A plan bound to a device."""

    allocations: tuple[tuple[Allocate, Shape, Shape, torch.dtype], ...]  # outputs, then scratch
    steps: tuple[Run, ...]
    results: int | slice  # which of the allocations to return


_plans: OrderedDict[tuple[Any, ...], _Ready] = OrderedDict()
_allocator_override: Callable[[torch.device], Allocate] | None = None


def launch(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    outs: Arguments = (),
    in_place: bool = False,
) -> Any:
    key: tuple[Any, ...] = (op, backend, variant)
    if scalars or options or outs:
        key += (options, *map(type, scalars + options), len(outs), in_place)
    addresses = []
    try:
        for tensor in tensors + outs:
            if tensor is None:
                addresses.append(0)
                key += (None,)
                continue
            if tensor.is_neg() or tensor.is_conj():
                return launch(
                    op, _resolved(tensors), scalars, options, backend, variant, outs, in_place
                )
            address = tensor.data_ptr()
            addresses.append(address)
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % ALIGNMENT)
        ready = _plans.get(key)
    except OpkilnError:
        raise
    except (RuntimeError, TypeError) as error:
        check_types(op, tensors, scalars, options)
        resolve_backend(backend, common_device(op, tensors), op.base)
        raise OpkilnError(f"{op.base}: cannot use these arguments: {error}") from error
    if ready is None:
        ready = _prepare(op, tensors, scalars, options, backend, variant, outs, in_place)
        if len(_plans) >= MAX_PLANS:
            _plans.popitem(last=False)
        _plans[key] = ready

    allocations, steps, results = ready
    fresh = []
    for allocate, shape, strides, dtype in allocations:
        tensor = allocate(shape, strides, dtype)
        fresh.append(tensor)
        addresses.append(tensor.data_ptr())
    for run in steps:
        run(addresses, scalars)
    return fresh[results]


def launch_into(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    outs: Arguments,
) -> None:
    for tensor in tensors + outs:
        if tensor is not None and (tensor.layout != torch.strided or tensor.is_nested):
            raise OpkilnError(f"{op.base}: out= and the inputs must be dense (strided) tensors")
    for out in outs:
        if out.is_neg() or out.is_conj():
            raise OpkilnError(f"{op.base}: out= must not be a lazily conjugated or negated view")
        if out.is_inference() and not torch.is_inference_mode_enabled():
            raise OpkilnError(f"{op.base}: out= was made in inference mode; write to it there")
    in_place = check_overlap(op, tensors, outs)
    launch(op, tensors, scalars, options, backend, variant, outs, in_place)
    torch.autograd.graph.increment_version(outs)


def _resolved(tensors: Arguments) -> Arguments:
    return tuple(None if t is None else t.resolve_conj().resolve_neg() for t in tensors)


def infos(tensors: Arguments) -> Arguments:
    return tuple(None if t is None else TensorInfo.of(t, t.data_ptr()) for t in tensors)


def _prepare(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    outs: Arguments,
    in_place: bool,
) -> _Ready:
    check_types(op, tensors, scalars, options)
    device = common_device(op, tensors + outs)
    allocator: Callable[[int], Allocate]
    if device.type == "meta":
        plan = Plan("", describe(op, infos(tensors), scalars, options), (), ())
        steps: tuple[Run, ...] = ()
        allocator = lambda _: allocate_on(device)  # noqa: E731
    else:
        runtime = runtime_for(resolve_backend(backend, device, op.base), device)
        given = infos(outs) or None
        plan = make_plan(
            op, runtime.target, infos(tensors), scalars, options, variant, given, in_place
        )
        steps = tuple(map(runtime.prepare, plan.steps))
        allocator = runtime.allocator
    outputs = () if outs else plan.outputs
    allocations = tuple(
        (
            _allocator_override(device) if _allocator_override else allocator(info.nbytes),
            info.shape,
            info.strides,
            info.dtype,
        )
        for info in (*outputs, *(dense((size,), torch.uint8) for size in plan.scratch))
    )
    single = op.signature.returns == "Tensor" and not outs
    return _Ready(allocations, steps, 0 if single else slice(len(outputs)))


def forget_plans() -> None:
    """Call this when something changes what a call would plan."""
    _plans.clear()


@contextlib.contextmanager
def allocating_with(allocator: Callable[[torch.device], Allocate]) -> Iterator[None]:
    """Take outputs and scratch from elsewhere, as a checker does to poison and guard them."""
    global _allocator_override
    previous, _allocator_override = _allocator_override, allocator
    forget_plans()
    try:
        yield
    finally:
        _allocator_override = previous
        forget_plans()
