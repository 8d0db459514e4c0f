"""A site is a place in a traced forward where one of our kernels may run, or else PyTorch's."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import Parameter

from opkiln.integrations import casts, nodes
from opkiln.integrations.ledger import Ledger, Place
from opkiln.ops.common.takeover import Request, Takeover


class Traits(NamedTuple):
    """What spelled-out code does with tensors of some dtypes."""

    dtype: torch.dtype  # of its result
    saves: tuple[bool, ...]  # for each tensor, whether autograd saves that very memory


class Call:
    """The site of one call of PyTorch's."""

    def __init__(self, takeover: Takeover, request: Request, part: list[fx.Node]) -> None:
        self.takeover, self.place = takeover, Place(takeover, nodes.child_of(part[-1]))
        self.plain, self.inputs = nodes.extracted(part, part[-1])

    def run(self, ledger: Ledger, tensors: Any, options: Any, inputs: Any) -> Any:
        x = tensors[0]
        # For a small input, even asking the rule would show in a decoding step.
        if type(x) is Tensor and x.numel() < ledger.smallest:
            return self.plain(*inputs)
        if self.takeover.casts_input and (narrow := casts.lowered(x)) is not x:
            ledger.gains += 1
            tensors = (narrow, *tensors[1:])
            inputs = [narrow if each is x else each for each in inputs]
        if ledger.takes(self.place, tensors, options):
            return self.takeover.run(*tensors, *options)
        return self.plain(*inputs)


class SpelledOut(Call):
    """The site of a formula. It keeps the plain code's dtype, and saves no more than that did."""

    def __init__(self, takeover: Takeover, request: Request, part: list[fx.Node]) -> None:
        super().__init__(takeover, request, part)
        steps = sum(nodes.is_arithmetic(each) or nodes.is_copy(each) for each in part)
        self.place = self.place._replace(steps=steps)
        self.positions = [self.inputs.index(each) for each in request.tensors]
        self.is_exposed = [not nodes.is_private(each) for each in request.tensors]
        # Autocast widens some of an activation's steps, only for the next layer to lower them.
        self.may_stay_narrow = len(request.tensors) == 1 and nodes.feeds_layers(part[-1])
        self.is_norm = bool(takeover.formula and takeover.formula.vectors)
        self._traits: dict[Any, Traits] = {}

    def run(self, ledger: Ledger, tensors: Any, options: Any, inputs: Any) -> Any:
        if ledger.refuses(self.place, tensors, options):
            return self.plain(*inputs)
        x, traits = tensors[0], self.traits(tensors, inputs)
        is_autocast = casts.autocast_dtype(x) is not None
        if traits.dtype != x.dtype and not (is_autocast and traits.dtype == torch.float32):
            reason = "its result has another dtype than its input"
            ledger.note(self.takeover.name, reason, self.place.child)
            return self.plain(*inputs)
        ledger.note(self.takeover.name, None, self.place.child)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            tensors = [
                each.clone() if self.needs_copy(at, each, traits) else each
                for at, each in enumerate(tensors)
            ]
        if x.is_contiguous() or not self.is_norm:
            result = self.takeover.run(*tensors, *options)
        else:
            result = _in_layout_of(x, self.takeover.run, tensors, options)
        if is_autocast and not self.may_stay_narrow:
            return result.to(traits.dtype)
        return result

    def needs_copy(self, at: int, x: Tensor, traits: Traits) -> bool:
        """Tell whether ours would save a tensor that the model is free to overwrite."""
        is_extra = at in self.takeover.saves and not traits.saves[at]
        return is_extra and self.is_exposed[at] and type(x) is not Parameter

    def traits(self, tensors: Sequence[Tensor], inputs: Sequence[Any]) -> Traits:
        """Run the plain code once on a single row, and see what it does."""
        key = (
            *[(each.dtype, each.requires_grad) for each in tensors],
            *[each for each in inputs if type(each) is torch.dtype],
            torch.is_grad_enabled(),
            tensors[0].is_cpu,
            casts.autocast_dtype(tensors[0]),
        )
        if key not in self._traits:
            rows = [_one_row(each) if isinstance(each, Tensor) else each for each in inputs]
            saved: set[int] = set()

            def pack(x: Tensor) -> Tensor:
                saved.add(x.untyped_storage().data_ptr())
                return x.detach()

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
                dtype = self.plain(*rows).dtype
            saves = tuple(rows[at].data_ptr() in saved for at in self.positions)
            self._traits[key] = Traits(dtype, saves)
        return self._traits[key]


def _in_layout_of(x: Tensor, norm: Callable[..., Tensor], tensors: Any, options: Any) -> Tensor:
    """A norm that is spelled out keeps the order of its input's dimensions, and ours would not."""
    order = sorted(range(x.dim()), key=lambda dim: -x.stride()[dim])
    back = [order.index(dim) for dim in range(x.dim())]
    if order[-1] == x.dim() - 1:
        return norm(tensors[0].permute(order), *tensors[1:], *options).permute(back)
    return norm(*tensors, *options).permute(order).contiguous().permute(back)


def _one_row(x: Tensor) -> Tensor:
    shape = (*[1] * (x.dim() - 1), *x.shape[-1:])
    return x.new_ones(shape, requires_grad=x.requires_grad and torch.is_grad_enabled())


def put(run: Callable[..., Any], at: fx.Node, *arguments: Any) -> fx.Node:
    """Add a node before `at` that calls a site's `run` with the ledger and these arguments."""
    ledger = next(iter(at.graph.nodes))
    with at.graph.inserting_before(at):
        node = at.graph.call_function(run, (ledger, *arguments))
    node.meta["site"] = run.__self__  # type: ignore[attr-defined]
    return node
