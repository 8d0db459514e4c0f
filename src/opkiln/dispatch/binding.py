"""Plan a call and bind the plan to its device, for its own sizes or for a whole class of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from opkiln.backends.runtime import Runtime, Simulator, allocate_on
from opkiln.core.bound import Allocate, Allocation, BoundPlan
from opkiln.core.contract import Operator
from opkiln.core.plan import Plan
from opkiln.core.signature import Arguments
from opkiln.core.symbolic import Symbol, Trace, known
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch.aliasing import check_own_overlap
from opkiln.dispatch.planning import describe, is_observed, make_plan

_allocator_override: Callable[[torch.device], Allocate] | None = None


@dataclass(frozen=True)
class Binder:
    """All that a plan depends on, but for the tensors' sizes and strides."""

    op: Operator
    runtime: Runtime | None  # None for meta tensors
    device: torch.device
    tensors: tuple[TensorInfo | None, ...]  # the inputs, and any `out=`, of some call of this kind
    num_inputs: int
    scalars: Arguments
    options: Arguments
    variant: str | None
    in_place: bool

    @functools.cached_property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda" and not self.is_simulated

    @functools.cached_property
    def is_simulated(self) -> bool:
        return self.runtime is None or isinstance(self.runtime, Simulator)

    def bind(self, sizes: Sequence[int], changing: Sequence[bool]) -> BoundPlan:
        """`sizes` are each tensor's shape and then its strides.

        The result also serves other values of the `changing` ones, as far as the planner allows.
        """
        plan = self.plan(sizes)
        if any(changing) and not (self.is_simulated or is_observed()):
            trace = Trace(sizes, changing)
            # A planner may do what symbols cannot, or tell them from integers. Then it plans anew
            # for each size. It has just succeeded on these sizes, so no error of the call is lost.
            with contextlib.suppress(TypeError, AttributeError, OverflowError):
                general = self.plan(trace.inputs)
                bound = self._bind(general, trace)
                if general == plan:
                    return bound
        return self._bind(plan, Trace(sizes, [False] * len(sizes)))

    def plan(self, sizes: Sequence[int]) -> Plan:
        inputs, outs = self._described(sizes)
        if self.runtime is None:
            return Plan("", describe(self.op, inputs, self.scalars, self.options), (), ())
        for out in outs:
            check_own_overlap(self.op, out)
        request = (self.scalars, self.options, self.variant, outs or None, self.in_place)
        return make_plan(self.op, self.runtime.target, inputs, *request)

    def _described(self, sizes: Sequence[int]) -> tuple[Arguments, Arguments]:
        rest = iter(sizes)

        def resized(info: TensorInfo) -> TensorInfo:
            shape, strides = (tuple(next(rest) for _ in range(info.rank)) for _ in range(2))
            return replace(info, shape=shape, strides=strides)

        tensors = tuple(info and resized(info) for info in self.tensors)
        return tensors[: self.num_inputs], tensors[self.num_inputs :]

    def _bind(self, plan: Plan, trace: Trace) -> BoundPlan:
        steps: tuple[Any, ...] = ()
        if isinstance(self.runtime, Simulator) and plan.steps:
            steps = (self.runtime.prepare_plan(plan, self._described(trace.inputs)[0]),)
        elif plan.steps:
            steps = tuple(map(self.runtime.bind, plan.steps))  # type: ignore[union-attr]
        has_outs = len(self.tensors) > self.num_inputs
        outputs = () if has_outs else plan.outputs
        scratch = (dense((size,), torch.uint8) for size in plan.scratch)
        allocations = tuple(map(self._allocation, (*outputs, *scratch)))
        is_single = self.op.signature.returns == ("Tensor",) and not has_outs
        sizes = trace.close()
        return BoundPlan(
            *sizes.encoded(), allocations, steps, -1 if is_single else len(outputs), sizes
        )

    def _allocation(self, info: TensorInfo) -> Allocation:
        def reference(size: Any) -> int:
            size = known(size)
            return ~size.trace.result(size) if isinstance(size, Symbol) else int(size)

        if _allocator_override or self.runtime is None:
            allocate = allocator_for(self.device)
        else:
            allocate = self.runtime.allocator(info.nbytes)
        shape, strides = (tuple(map(reference, each)) for each in (info.shape, info.strides))
        return Allocation(allocate, shape, strides, info.dtype)


def allocator_for(device: torch.device) -> Allocate:
    return (_allocator_override or allocate_on)(device)


@contextlib.contextmanager
def overriding_allocator(allocator: Callable[[torch.device], Allocate]) -> Iterator[None]:
    global _allocator_override
    previous, _allocator_override = _allocator_override, allocator
    try:
        yield
    finally:
        _allocator_override = previous
