"""Intercept PyTorch's functions one by one, in a forward that cannot be traced.

That costs microseconds on every operation, so a module keeps to it only where it gains.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opkiln.core import torch_private
from opkiln.integrations import rules
from opkiln.integrations.ledger import Ledger, Place

_PLACES = {function: Place(takeover) for function, takeover in rules.BY_FUNCTION.items()}


class TakeoverMode(TorchFunctionMode):
    """It is open during one forward of one module, but not during its children's."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.gains = ledger, False
        self.entered: list[Any] = []  # the interceptors of the children that were called
        self._recording = _recording()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in rules.BY_FUNCTION or torch.compiler.is_compiling():
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, takeover = kwargs or {}, rules.BY_FUNCTION[func]
        if request := rules.translated(func, args, kwargs):
            # A function that the module checkpoints is repeated outside this mode.
            if _recording() != self._recording:
                self.ledger.note(takeover.name, "the module checkpoints it, or turns autograd off")
            elif self.ledger.takes(_PLACES[func], *request):
                self.gains = True
                return takeover.run(*request.tensors, *request.options)
        return func(*args, **kwargs)


def _recording() -> tuple[Any, bool]:
    """Checkpointing either sets hooks for saved tensors, or turns autograd off."""
    return torch_private.saved_tensors_hooks(True), torch.is_grad_enabled()


def current_mode() -> TakeoverMode | None:
    mode = torch_private.torch_function_modes() and torch_private.current_function_mode()
    return mode if isinstance(mode, TakeoverMode) else None


def without_mode(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if current_mode() is None:
        return function(*args, **kwargs)
    mode = torch_private.pop_function_mode()
    try:
        return function(*args, **kwargs)
    finally:
        torch_private.push_function_mode(mode)
