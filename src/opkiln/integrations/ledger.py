"""Decide for real tensors whether one of our kernels runs, and keep the reasons for the report."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from opkiln.core import torch_private
from opkiln.integrations import rules
from opkiln.ops.common.takeover import UNMEASURED, Takeover

PLAIN = (Tensor, Parameter)


class Place(NamedTuple):
    """Where in a forward a call may be taken over."""

    takeover: Takeover
    child: str = ""  # the path of the child that the call belongs to, if that was traced in
    steps: int = 1  # the number of PyTorch's kernels that run there


class _Answer(NamedTuple):
    """What a rule last said at a place. A training step asks the same as the one before."""

    are_alike: Callable[..., bool]
    tensors: int
    options: Any
    device: str
    switches: tuple[Any, ...]
    reason: str | None


class Ledger:
    """Records which of one module's calls were taken over, and why the others were not."""

    smallest = 2**13  # No single call is taken for a smaller input than this, nor reported.

    def __init__(self) -> None:
        # This maps each child and operator to why it was not taken, or to None if it was.
        self.reasons: dict[tuple[str, str], str | None] = {}
        self.gains = 0  # the number of times that intercepting the module has been of use
        self.children: set[str] = set()  # the paths of those whose calls are in this record
        self._answers: dict[Any, _Answer] = {}

    def note(self, op: str, reason: str | None, child: str = "") -> None:
        self.gains += reason is None
        if self.reasons.get((child, op), "") is not None:
            self.reasons[child, op] = reason

    def takes(self, place: Place, tensors: tuple[Any, ...], options: Any) -> bool:
        if self.refuses(place, tensors, options):
            return False
        self.note(place.takeover.name, None, place.child)
        return True

    def refuses(self, place: Place, tensors: tuple[Any, ...], options: Any) -> bool:
        """Ask the operator's rule, and note its reason if it has one."""
        present = [each for each in tensors if each is not None]
        last = self._answers.get(id(place))
        if (
            last is not None
            and last.tensors == len(present)
            and last.are_alike(*present)
            and last.options == options
            and last.switches == rules.switches(last.device)
        ):
            return last.reason is not None
        reason = _obstacle(present, options)
        if reason is None:
            device = present[0].device
            switches = rules.switches(device.type)
            reason = _asked(place, tensors, options, device, switches)
            answer = (alike(*present), len(present), options, device.type, switches, reason)
            self._answers[id(place)] = _Answer(*answer)
        if reason and isinstance(x := tensors[0], Tensor) and x.numel() >= self.smallest:
            self.note(place.takeover.name, reason, place.child)
        return reason is not None


def alike(*tensors: Tensor) -> Callable[..., bool]:
    """Return a quick test for tensors of these types and layouts, under the present modes."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return torch_private.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def is_ordinary(x: Any) -> bool:
    return type(x) in PLAIN and x.layout is torch.strided and not x.is_nested


def _obstacle(tensors: list[Any], options: Any) -> str | None:
    if not (tensors and all(map(is_ordinary, tensors))):
        return "a tensor is of a subclass, sparse or nested"
    if any(each.device != tensors[0].device for each in tensors):
        return "the tensors are on several devices"
    if not (tensors[0].is_cpu or tensors[0].is_cuda):
        return UNMEASURED
    return "an option is a tensor" if rules.frozen(options) is NotImplemented else None


def _asked(place: Place, tensors: Any, options: Any, device: Any, switches: Any) -> str | None:
    layouts = tuple(None if x is None else (x.shape, x.stride(), x.dtype) for x in tensors)
    records, *others = switches
    needs_grad = tuple(records and x is not None and x.requires_grad for x in tensors)
    situation = (needs_grad, *others, False, place.steps)
    return rules.why_not(place.takeover, device, layouts, situation, *rules.frozen(options))
