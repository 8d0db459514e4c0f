"""Reach a `transformers` model's loss before its logits are widened, or before they exist at all.

The model's own loss code runs as it is, on a `Logits` in place of the tensor. That follows casts,
views and slices without doing them. If `cross_entropy` comes next, one of our operators runs on
what the logits were to be made from. Anything else makes the real tensor first.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkiln.core import torch_private
from opkiln.integrations import tracing
from opkiln.integrations.ledger import Ledger, Place
from opkiln.integrations.mode import without_mode
from opkiln.ops.cross_entropy.takeover import LOSS, translate, widened
from opkiln.ops.linear_cross_entropy.takeover import HEAD_AND_LOSS

_LOSS, _HEAD_AND_LOSS = Place(LOSS), Place(HEAD_AND_LOSS)


class Logits:
    """`rows` holds the logits, or with a `head`, that layer's input. `make` gives the tensor."""

    def __init__(
        self, ledger: Ledger, make: Callable[[], Tensor], rows: Tensor, head: Any = None
    ) -> None:
        self._ledger, self._rows, self._head, self._widens = ledger, rows, head, False
        self._make = self._make_first = functools.cache(make)
        self.device = rows.device

    @property
    def shape(self) -> torch.Size:
        classes = len(self._head.weight) if self._head else self._rows.shape[-1]
        return torch.Size((*self._rows.shape[:-1], classes))

    def _after(self, step: Callable[[Tensor], Tensor], rows: Tensor, widens: bool = False) -> Any:
        make = self._make
        after = Logits(self._ledger, lambda: step(make()), rows, self._head)
        after._widens, after._make_first = self._widens or widens, self._make_first
        return after

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> Any:
        return self._after(Tensor.float, self._rows, widens=True)

    def contiguous(self) -> Any:
        return self._after(Tensor.contiguous, self._rows)

    def reshape(self, *shape: Any) -> Any:
        if shape != (-1, self.shape[-1]):
            return self._tensor().reshape(*shape)
        return self._after(lambda x: x.reshape(shape), self._rows.flatten(0, -2))

    view = reshape

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        keeps_rows = parts[-1] == slice(None) or (... not in parts and len(parts) < len(self.shape))
        if not (all(each is ... or type(each) is slice for each in parts) and keeps_rows):
            return self._tensor()[index]
        return self._after(lambda x: x[index], self._rows[index])

    def _tensor(self) -> Tensor:
        if self._head is not None:
            self._ledger.note(
                HEAD_AND_LOSS.name, "the model uses its logits for more than the loss"
            )
        return self._make()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.cross_entropy and isinstance(logits := args[0], Logits):
            request = translate(*args, **kwargs or {})
            tensors, options = widened(request) if logits._widens else request
            head = logits._head
            place, own = (_HEAD_AND_LOSS, (head.weight, head.bias)) if head else (_LOSS, ())
            tensors = (logits._rows, *own, *tensors[1:])
            # Once the tensor has been made, the model may have written to it.
            is_pending = logits._rows.dim() == 2 and not logits._make_first.cache_info().currsize
            if is_pending and logits._ledger.takes(place, tensors, options):
                return without_mode(place.takeover.run, *tensors, *options)
            return func(logits._make(), *args[1:], **kwargs or {})
        args, kwargs = torch_private.tree_map_only(Logits, Logits._tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self._tensor(), name)(*others)


for _name in ("add", "sub", "mul", "truediv"):
    for _form in ("__{}__", "__r{}__", "__i{}__"):
        setattr(Logits, _form.format(_name), _forwarded(_form.format(_name)))
for _name in ("__neg__", "__setitem__", "__len__"):
    setattr(Logits, _name, _forwarded(_name))


@contextlib.contextmanager
def _with_attribute(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    vars(module)[name] = value
    try:
        yield
    finally:
        vars(module).pop(name, None)


def owner_of_loss(model: nn.Module) -> Any:
    """Return the outermost model of `transformers` in this one, or None."""
    return next((each for each in model.modules() if hasattr(type(each), "loss_function")), None)


def with_our_loss(model: nn.Module, ledger: Ledger, fuses: bool, run: Callable[[], Any]) -> Any:
    """Return `run()`, which calls a model that was given labels."""
    owner = owner_of_loss(model)
    # A wrapper of this model may have seen to the loss already.
    if owner is None or getattr(vars(owner).get("_loss_function"), "func", 0) is _loss_function:
        return _without_logits(run())
    with contextlib.ExitStack() as stack:
        is_standard = "_loss_function" not in vars(owner)
        head = owner.get_output_embeddings() if fuses else None
        if is_standard and type(head) is nn.Linear and tracing.is_called_plainly(head):
            defer = functools.partial(_deferred, ledger, head)
            stack.enter_context(_with_attribute(head, "forward", defer))
        elif fuses:
            reason = "it needs the standard loss, and a head that is a plain Linear with no hooks"
            ledger.note(HEAD_AND_LOSS.name, reason)
        if is_standard:
            wrapper = functools.partial(_loss_function, owner, ledger)
            stack.enter_context(_with_attribute(owner, "_loss_function", wrapper))
        result = run()
    return _without_logits(result)


def _deferred(ledger: Ledger, head: nn.Linear, x: Tensor) -> Logits:
    return Logits(ledger, lambda: F.linear(x, head.weight, head.bias), x, head)


def _loss_function(owner: Any, ledger: Ledger, /, *args: Any, **named: Any) -> Any:
    vars(owner).pop("_loss_function", None)
    function = owner.loss_function

    def pending(x: Any) -> Any:
        return Logits(ledger, lambda: x, x) if type(x) is Tensor else x

    if getattr(function, "__name__", None) in ("ForCausalLMLoss", "ForMaskedLMLoss"):
        args = (*map(pending, args[:1]), *args[1:])
        named = {name: pending(x) if name == "logits" else x for name, x in named.items()}
    return function(*args, **named)


def _without_logits(result: Any) -> Any:
    if isinstance(result, dict) and any(isinstance(each, Logits) for each in result.values()):
        return type(result)(**{k: v for k, v in result.items() if not isinstance(v, Logits)})
    if type(result) is tuple:
        return tuple(None if isinstance(each, Logits) else each for each in result)
    return result
