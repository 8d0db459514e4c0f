"""The direct launch: build a key, find the plan, allocate, run. Every route ends here."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from opkiln.backends import resolve_backend, runtime_for
from opkiln.backends.runtime import Allocate, Run, Simulator, allocate_on
from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Plan
from opkiln.core.signature import Arguments
from opkiln.core.tensors import ALIGNMENT, Shape, TensorInfo, dense
from opkiln.dispatch.aliasing import check_overlap
from opkiln.dispatch.planning import check_types, common_device, describe, make_plan

MAX_PLANS = 4096
_MAX_ALIKE = 8

# A plan bound to a device. Given the tensors' addresses and the scalars, it allocates and runs.
Ready = Callable[[list[int], Arguments], Any]
# Whether tensors are like those of an earlier call, whether those required grad, and its plan.
Shortcut = tuple[Callable[..., bool], bool, Ready]

_plans: OrderedDict[tuple[Any, ...], Ready] = OrderedDict()
# Reading a full key out of the tensors in Python costs as much as all the rest of a call. So plans
# that the direct route has used also stand here, under a short key, each behind one of the guards
# that torch.compile uses. In one C++ call that compares every tensor's type, dtype, device, sizes,
# strides and dispatch keys, which hold the conjugate bit and the thread's modes and transforms.
shortcuts: OrderedDict[tuple[Any, ...], tuple[Shortcut, ...]] = OrderedDict()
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
    short_key: tuple[Any, ...] | None = None,
) -> Any:
    """With `short_key`, leave a shortcut to the plan under it."""
    key = (op, backend, variant, options, len(outs), in_place, *map(type, scalars + options))
    addresses = []
    try:
        for tensor in tensors + outs:
            if tensor is None:
                addresses.append(0)
                key, short_key = (*key, None), None
            elif tensor.is_neg() or tensor.is_conj():
                plain = tuple(t if t is None else t.resolve_conj().resolve_neg() for t in tensors)
                return launch(op, plain, scalars, options, backend, variant, outs, in_place)
            else:
                addresses.append(tensor.data_ptr())
                misalignment = addresses[-1] % ALIGNMENT
                if (
                    tensor.numel()
                    and not tensor.is_meta
                    and not tensor.untyped_storage().data_ptr()
                ):
                    raise OpkilnError(
                        f"{op.base}: a tensor of shape {tuple(tensor.shape)} has no memory"
                    )
                key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, misalignment)
                short_key = None if misalignment else short_key
        ready = _plans.get(key)
    except OpkilnError:
        raise
    except (RuntimeError, TypeError) as error:
        check_types(op, tensors, scalars, options)
        resolve_backend(backend, common_device(op, tensors), op.base)
        raise OpkilnError(f"{op.base}: cannot use these arguments: {error}") from error
    if ready is None:
        ready = _prepare(op, tensors, scalars, options, backend, variant, outs, in_place)
        _remember(_plans, key, ready)
    if short_key is not None:
        _leave_shortcut(short_key, tensors, ready)
    return ready(addresses, scalars)


def _remember(cache: OrderedDict[Any, Any], key: tuple[Any, ...], value: Any) -> None:
    if len(cache) >= MAX_PLANS:
        cache.popitem(last=False)
    cache[key] = value


def _leave_shortcut(key: tuple[Any, ...], tensors: Arguments, ready: Ready) -> None:
    guards: Any = torch._C._dynamo.guards.TensorGuards
    matches = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    newest = (matches, any(tensor.requires_grad for tensor in tensors), ready)
    _remember(shortcuts, key, (newest, *shortcuts.get(key, ()))[:_MAX_ALIKE])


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
) -> Ready:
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
        if isinstance(runtime, Simulator) and plan.steps:
            steps = (runtime.prepare_plan(plan, infos(tensors)),)
        else:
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
    single = op.signature.returns == ("Tensor",) and not outs
    return _bind(allocations, steps, 0 if single else slice(len(outputs)))


def _bind(
    allocations: tuple[tuple[Allocate, Shape, Shape, torch.dtype], ...],
    steps: tuple[Run, ...],
    results: int | slice,
) -> Ready:
    """`allocations` are the outputs and then the scratch, and `results` picks what to return."""

    def ready(addresses: list[int], scalars: Arguments) -> Any:
        fresh = []
        for allocate, shape, strides, dtype in allocations:
            fresh.append(allocate(shape, strides, dtype))
            addresses.append(fresh[-1].data_ptr())
        for run in steps:
            run(addresses, scalars)
        return fresh[results]

    if (len(allocations), len(steps), results) != (1, 1, 0):
        return ready
    ((allocate, shape, strides, dtype),), (run,) = allocations, steps

    def ready_without_loops(addresses: list[int], scalars: Arguments) -> Any:
        output = allocate(shape, strides, dtype)
        addresses.append(output.data_ptr())
        run(addresses, scalars)
        return output

    return ready_without_loops


def allocate(info: TensorInfo, device: torch.device) -> torch.Tensor:
    """Allocate an output for a kernel that has no plan, from wherever a plan would get it."""
    return (_allocator_override or allocate_on)(device)(info.shape, info.strides, info.dtype)


def forget_plans() -> None:
    """Call this when something changes what a call would plan."""
    _plans.clear()
    shortcuts.clear()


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
