"""`opkiln.accelerate`, which leaves each module its type and adds a few attributes to the instance.

One of them is the slot that `Module.compile` uses, through which an `Interceptor` gets the calls.
The others see to it that a pickle holds the plain model, and that no copy calls the original.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import nn

from opkiln.core.errors import OpkilnError
from opkiln.core.torch_private import REPLICATE
from opkiln.integrations.generation import Generation
from opkiln.integrations.interceptor import Interceptor, interceptors_in
from opkiln.integrations.loss import owner_of_loss
from opkiln.integrations.tracing import INTERCEPTOR

M = TypeVar("M", bound=nn.Module)


@dataclass(frozen=True)
class Decision:
    """Whether `op` was taken over in a module. If no call of it was, `reason` says why."""

    module: str
    op: str
    taken: bool
    reason: str | None


def accelerate(model: M, *, fused_loss: bool = False) -> M:
    """Run `model`'s operations on our kernels where those are known to be faster.

    The model is changed in place, and returned. `acceleration_report` says what was taken over, and
    `restore` undoes the change.

    With `fused_loss`, a `transformers` model that is given `labels` never holds all its logits. Its
    loss comes from `linear_cross_entropy`, and its `logits` is None.
    """
    modules = list(_checked(model, "accelerate").modules())
    owner = owner_of_loss(model)
    if fused_loss and owner is None:
        raise OpkilnError(
            f"accelerate: fused_loss needs a model of transformers, got {type(model).__name__}"
        )
    leads_to_loss = modules[: modules.index(owner) + 1] if owner is not None else []
    for module in modules:
        # These are compiled already, and copy themselves in their own ways.
        if not isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
            interceptor = vars(module).get(INTERCEPTOR) or _attach(module)
            interceptor.fuse_loss(fused_loss and module in leads_to_loss)
            interceptor.arm()
    return model


def restore(model: M) -> M:
    """Undo `accelerate`, in place."""
    for module in _checked(model, "restore").modules():
        _detach(vars(module))
    return model


def acceleration_report(model: nn.Module) -> list[Decision]:
    """Report which operations have been taken over so far, and why the others were not.

    A call that was left to PyTorch is not listed if its input was small.
    """
    reasons: dict[tuple[str, str], str | None] = {}
    for name, interceptor in interceptors_in(_checked(model, "acceleration_report")):
        for (child, op), reason in interceptor.ledger.reasons.items():
            key = ".".join(filter(None, (name, child))), op
            reasons[key] = reasons.get(key, reason) and reason
    return [Decision(*key, reason is None, reason) for key, reason in reasons.items()]


def _checked(model: nn.Module, caller: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise OpkilnError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    return model


class _Attribute(functools.partial[Any]):
    """A method that `accelerate` has put on an instance."""


def _attach(module: nn.Module) -> Interceptor:
    own, interceptor = vars(module), Interceptor(module)
    own[INTERCEPTOR] = interceptor
    own["__getstate__"] = _Attribute(_plainly, interceptor, "__getstate__")
    own[REPLICATE] = _Attribute(_plainly, interceptor, REPLICATE)
    own["__deepcopy__"] = _Attribute(_deep_copy, interceptor)
    kind: Any = type(module)
    if hasattr(kind, "generate") and hasattr(kind, "_sample") and "generate" not in own:
        # This holds the module's attributes, which hold it. The module's end breaks that cycle.
        alive = weakref.ref(module, lambda _: _detach(own))
        own["generate"] = method = _Attribute(_generate, alive, kind, own, Generation())
        plain = kind.generate.__get__(module)
        vars(method).update(__signature__=signature(plain), __doc__=plain.__doc__)
    return interceptor


def _generate(
    alive: Any, kind: Any, own: dict[str, Any], generation: Generation, /, *args: Any, **named: Any
) -> Any:
    if (module := alive()) is None:  # In `accelerate(load()).generate()`, only the method is left.
        (module := object.__new__(kind)).__dict__ = own
        accelerate(module)
    interceptor = own.get(INTERCEPTOR)
    if interceptor is None:  # The model has been restored.
        return type(module).generate(module, *args, **named)
    return generation(module, interceptor.ledger.note, *args, **named)


def _detach(own: dict[str, Any]) -> dict[str, Any]:
    ours = [name for name, value in own.items() if isinstance(value, (Interceptor, _Attribute))]
    return {name: own.pop(name) for name in ours}


@contextlib.contextmanager
def _detached(module: nn.Module) -> Iterator[None]:
    ours = _detach(vars(module))
    try:
        yield
    finally:
        vars(module).update(ours)


def _plainly(interceptor: Interceptor, method: str) -> Any:
    with _detached(module := interceptor.module()):
        result = getattr(module, method)()
        return dict(result) if result is vars(module) else result


def _deep_copy(interceptor: Interceptor, memo: dict[int, Any]) -> nn.Module:
    with _detached(module := interceptor.module()):
        twin = copy.deepcopy(module, memo)
    own = _attach(twin)
    own.fuse_loss(interceptor.fuses_loss)
    own.arm()
    return twin
