"""Decide, call by call, whether one of our kernels runs in place of PyTorch's."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opkiln.core import torch_private
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.integrations import wins
from opkiln.integrations.translations import TRANSLATIONS, Translated

PLAIN = (Tensor, torch.nn.Parameter)


class Ledger:
    """Records which of one module's calls were taken over, and why the others were not."""

    taken_by_all: ClassVar[int] = 0

    def __init__(self) -> None:
        # This says for each kind of input whether any call was taken. If not, no mode opens for it.
        self.gains: dict[tuple[Any, ...], bool] = {}
        # This maps each operator to the reason why it was not taken, or to None if it was.
        self.reasons: dict[str, str | None] = {}
        self.has_trained = False  # It turns true once a call is taken while autograd records.

    def note(self, op: str, reason: str | None) -> None:
        if reason is None:
            Ledger.taken_by_all += 1
            self.has_trained |= torch.is_grad_enabled()
        if self.reasons.get(op, "") is not None:
            self.reasons[op] = reason


def attempt(call: Translated, ledger: Ledger) -> Any:
    """Return our result for the call, or None to leave it to PyTorch."""
    reason, result = call.obstacle, None
    if any(isinstance(x, Tensor) and type(x) not in PLAIN for x in call.arguments):
        reason = "a tensor is of a subclass"
    elif torch_private.are_transforms_active() or torch_private.forward_ad_level >= 0:
        reason = "a function transform is active"
    try:
        if not (reason := reason or wins.why_not(call.op, *call.arguments)):
            result = call.function(*call.arguments, **call.keywords)
    except CompileError:
        raise
    except (OpkilnError, AttributeError, IndexError, TypeError) as error:
        reason = str(error)  # If the arguments are wrong, PyTorch will say so in its own way.
    ledger.note(call.op, reason)
    return result


class TakeoverMode(TorchFunctionMode):
    """Intercepts PyTorch's functions during one forward of one module, but not its children's."""

    def __init__(self, ledger: Ledger, kind: tuple[Any, ...]) -> None:
        self._ledger, self._kind = ledger, kind
        self._hooks = torch_private.saved_tensors_hooks(True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (translate := TRANSLATIONS.get(func)) and not torch.compiler.is_compiling():
            try:
                call = translate(*args, **kwargs)
            except (TypeError, AttributeError, RuntimeError):
                return func(*args, **kwargs)
            # A function that the module checkpoints is recomputed outside this mode, and must save
            # the same tensors both times. New saved-tensor hooks show that checkpointing is on.
            if torch_private.saved_tensors_hooks(True) != self._hooks:
                call = call._replace(obstacle="the module checkpoints it")
            if (result := attempt(call, self._ledger)) is not None:
                self._ledger.gains[self._kind] = True
                return result
        return func(*args, **kwargs)
