"""Run other operators as steps of a plan, so that one operator can be composed of others."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch

from opkiln.backends.rows import ABSENT, View
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.contract import Operator
from opkiln.core.plan import Buffer, Fill, Launch, Plan, Struct, TensorMap, Work
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch.planning import make_plan
from opkiln.ops.copy import COPY


class Nesting:
    """Adds calls to a plan. Each runs in its default variant, and all share their scratch."""

    def __init__(self, plan: PlanBuilder) -> None:
        self._plan = plan
        self._rooms: dict[tuple[Hashable, torch.dtype], int] = {}

    def room(self, name: Hashable, info: TensorInfo) -> View:
        """Return scratch for a tensor. All tensors of one name take turns in the same memory."""
        key, slots = (name, info.dtype), self._plan.slots
        if key not in self._rooms:
            self._rooms[key] = self._plan.reserve(info.span, info.dtype).slot
        slot = self._rooms[key]
        slots[slot] = dense((max(slots[slot].numel, info.span),), info.dtype)
        return View(slot, info)

    def as_rows(self, name: str, trailing: int = 0) -> View:
        """Merge all but a tensor's `trailing` dimensions. Where its strides forbid it, copy it."""
        view = View.of(self._plan.call, name)
        leading = view.info.rank - trailing
        if (rows := view.merged(leading)) is None:
            copy = self.room(name, dense(view.info.shape, view.info.dtype))
            self.run(COPY, copy, [view])
            rows = copy.merged(leading)
        assert rows is not None
        return rows

    def run(self, op: Operator, out: View, inputs: list[View], *options: Any) -> None:
        """Add a call of an operator with one result."""
        infos = tuple(None if view.slot == ABSENT else view.info for view in inputs)
        inner = make_plan(op, self._plan.call.target, infos, options=options, outs=(out.info,))
        self._insert(inner, [*inputs, out])

    def attempt(
        self,
        op: Operator,
        planner: Callable[[Call], Work | None],
        out: View,
        inputs: list[View],
        *options: Any,
    ) -> bool:
        """Add a call as a planner of its own would run it. Return False if that one declines."""
        infos = tuple(view.info for view in inputs)
        call = Call(self._plan.call.target, infos, (out.info,), options=options, op=op)
        if inner := planner(call):
            self._insert(inner, [*inputs, out])
        return inner is not None

    def _insert(self, inner: Plan | Work, tensors: list[View]) -> None:
        assert all(view.start == 0 for view in tensors), "a plan can name only the start of a slot"
        scratch = (self.room(at, dense((n,), torch.uint8)) for at, n in enumerate(inner.scratch))
        slots = [view.slot for view in (*tensors, *scratch)]
        self._plan.add(*(_renumbered(step, slots) for step in inner.steps))


def _renumbered(part: Any, slots: list[int]) -> Any:
    """Return a step or an argument, with each of its slots looked up in `slots`."""
    match part:
        case Buffer() | TensorMap() | Fill():
            return replace(part, slot=slots[part.slot])
        case Struct(fields):
            return Struct(tuple(_renumbered(each, slots) for each in fields))
        case Launch(arguments=arguments):
            return replace(part, arguments=tuple(_renumbered(each, slots) for each in arguments))
    return part
