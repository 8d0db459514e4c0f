"""The cache of plans, and the direct launch that every route ends in."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from opkiln.backends import resolve_backend, runtime_for
from opkiln.backends.runtime import Gpu, Runtime
from opkiln.core.bound import Allocate, BoundPlan
from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import ALIGNMENT, TensorInfo
from opkiln.dispatch import executor, native
from opkiln.dispatch.aliasing import check_outs
from opkiln.dispatch.autograd import Recorder
from opkiln.dispatch.binding import Binder, allocator_for, overriding_allocator
from opkiln.dispatch.planning import check_types, common_device

MAX_PLANS = 4096


class Family:
    """The plans of calls that differ only in their sizes and strides.

    The first is for its own sizes. Each later one is planned on symbols for the tensors that have
    changed since, and so serves a class of sizes.
    """

    def __init__(self, binder: Binder, sizes: tuple[int, ...]) -> None:
        self.binder = binder
        self.plans: list[BoundPlan] = []
        self._first_sizes = sizes
        self._changed: set[int] = set()
        # The tensor that each size belongs to.
        self._owners = [at for at, x in enumerate(binder.tensors) if x for _ in range(2 * x.rank)]

    def add(self, sizes: tuple[int, ...]) -> BoundPlan:
        both = zip(self._owners, self._first_sizes, sizes, strict=True)
        changed = self._changed | {owner for owner, first, size in both if first != size}
        self.plans.append(plan := self.binder.bind(sizes, [at in changed for at in self._owners]))
        self._changed = changed
        return plan


_families: dict[tuple[Any, ...], Family] = {}
_plan_count = 0


def launch(
    op: Operator,
    tensors: Arguments,
    scalars: Arguments,
    options: Arguments,
    backend: str | None,
    variant: str | None,
    out: Any = None,
    needs_grad: bool = False,
    is_routed: bool = False,
) -> Any:
    """Run the call. `is_routed` says that `routes.call` sent it here unchanged."""
    outs = () if out is None else as_tuple(out)
    try:
        in_place = bool(outs) and check_outs(op, tensors, outs)
        for tensor in tensors:
            if tensor is not None and (tensor.is_neg() or tensor.is_conj()):
                plain = tuple(t if t is None else t.resolve_conj().resolve_neg() for t in tensors)
                return launch(op, plain, scalars, options, backend, variant, out, needs_grad)
        kinds, sizes, addresses = _read(op, tensors + outs)
        key = (op, backend, variant, options, len(outs), in_place, *kinds)
        key += tuple(map(type, scalars + options))
        family = _families.get(key)
    except OpkilnError:
        raise
    except (AttributeError, RuntimeError, TypeError) as error:
        check_types(op, tensors, scalars, options)
        resolve_backend(backend, common_device(op, tensors), op.base)
        raise OpkilnError(f"{op.base}: cannot use these arguments: {error}") from error
    if family is None:
        check_types(op, tensors, scalars, options)
        device = common_device(op, tensors + outs)
        described, request = infos(tensors + outs), (scalars, options, variant, in_place)
        binder = Binder(
            op, _runtime(op, backend, device), device, described, len(tensors), *request
        )
        family = Family(binder, sizes)

    runtime = usual = family.binder.runtime
    if family.binder.is_on_gpu:
        gpu: Gpu = usual  # type: ignore[assignment]
        if (runtime := gpu.for_current_stream()) is not usual:
            key += (runtime,)
            family = _families.get(key) or Family(replace(family.binder, runtime=runtime), sizes)
    plan, numbers = _find(family, sizes)
    _families[key] = family
    if family.binder.is_on_gpu:
        with runtime.current_stream() as stream:  # type: ignore[union-attr]
            result = executor.run(plan, numbers, addresses, scalars, stream)
    else:
        result = executor.run(plan, numbers, addresses, scalars, 0)
    choices = options, backend, variant, True
    recorder = Recorder.of(op, tensors, result, *choices) if needs_grad else None
    if runtime is usual and not family.binder.is_simulated:
        arguments = (op, tensors, scalars, options, backend, variant, out)
        context = getattr(runtime, "context_check", b"")
        native.learn(arguments, is_routed, family.plans, context, recorder if is_routed else None)
    if not outs:
        return recorder.record(result, tensors, scalars) if recorder else result
    torch.autograd.graph.increment_version(outs)
    return out


native.serve_with(launch=launch)


def _read(op: Operator, tensors: Arguments) -> tuple[list[Any], tuple[int, ...], list[int]]:
    """Return what kind of tensor each is, all their sizes and strides, and their addresses."""
    kinds: list[Any] = []
    sizes: tuple[int, ...] = ()
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
    for tensor, address in zip(tensors, addresses, strict=True):
        if tensor is None:
            kinds.append(None)
            continue
        has_memory = address > tensor.storage_offset() * tensor.itemsize
        if not has_memory and tensor.numel() and not tensor.is_meta:
            raise OpkilnError(f"{op.base}: a tensor of shape {tuple(tensor.shape)} has no memory")
        kinds.append((tensor.dim(), tensor.dtype, tensor.device, address % ALIGNMENT))
        sizes += (*tensor.shape, *tensor.stride())
    return kinds, sizes, addresses


def _runtime(op: Operator, backend: str | None, device: torch.device) -> Runtime | None:
    if device.type == "meta":
        return None
    return runtime_for(resolve_backend(backend, device, op.base), device)


@functools.lru_cache(maxsize=MAX_PLANS)
def _find(family: Family, sizes: tuple[int, ...]) -> tuple[BoundPlan, list[int]]:
    """Return the plan for these sizes and its numbers, binding one if there is none."""
    global _plan_count
    for plan in reversed(family.plans):
        if (numbers := plan.sizes.evaluate(sizes)) is not None:
            return plan, numbers
    if _plan_count >= MAX_PLANS:
        # Native calls leave no trace of which plans are in use. Those soon come back.
        forget_plans()
        family.plans = []
    plan = family.add(sizes)
    _plan_count += 1
    numbers = plan.sizes.evaluate(sizes)
    assert numbers is not None
    return plan, numbers


def infos(tensors: Arguments) -> Arguments:
    return tuple(None if t is None else TensorInfo.of(t, t.data_ptr()) for t in tensors)


def allocate(info: TensorInfo, device: torch.device) -> torch.Tensor:
    """Allocate an output for a kernel that has no plan, from wherever a plan would get it."""
    return allocator_for(device)(info.shape, info.strides, info.dtype)


def forget_plans() -> None:
    """Call this when something changes what a call would plan."""
    global _plan_count
    _families.clear()
    _find.cache_clear()
    native.forget()
    _plan_count = 0


@contextlib.contextmanager
def allocating_with(allocator: Callable[[torch.device], Allocate]) -> Iterator[None]:
    """Take outputs and scratch from elsewhere, as a checker does to poison and guard them."""
    try:
        with overriding_allocator(allocator):
            forget_plans()
            yield
    finally:
        forget_plans()
