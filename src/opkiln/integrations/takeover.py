"""Decide, call by call, whether one of our kernels runs in place of PyTorch's."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from opkiln.core.errors import CompileError, OpkilnError
from opkiln.integrations import wins
from opkiln.integrations.translations import TRANSLATIONS, Translated

PLAIN = (Tensor, torch.nn.Parameter)


class Ledger:
    """What one module has been seen to do."""

    taken_by_all: ClassVar[int] = 0

    def __init__(self) -> None:
        # For each kind of input, whether any call was taken. If not, it is not watched again.
        self.gains: dict[tuple[Any, ...], bool] = {}
        # For each operator that was taken, None; for the others, why not.
        self.reasons: dict[str, str | None] = {}
        self.has_trained = False  # whether a call was taken while autograd was recording

    def note(self, op: str, reason: str | None) -> None:
        if reason is None:
            Ledger.taken_by_all += 1
            self.has_trained |= torch.is_grad_enabled()
        if self.reasons.get(op, "") is not None:
            self.reasons[op] = reason


def attempt(call: Translated, ledger: Ledger) -> Any:
    """Our result, or None to leave the call to PyTorch."""
    reason, result = call.obstacle, None
    if any(isinstance(x, Tensor) and type(x) not in PLAIN for x in call.arguments):
        reason = "a tensor is of a subclass"
    elif torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        reason = "a function transform is active"
    try:
        if not (reason := reason or wins.why_not(call.op, *call.arguments)):
            result = call.function(*call.arguments, **call.keywords)
    except CompileError:
        raise
    except (OpkilnError, AttributeError, IndexError, TypeError) as error:
        reason = str(error)  # if the arguments are wrong, PyTorch will say so in its own way
    ledger.note(call.op, reason)
    return result


class Watch(TorchFunctionMode):
    """Open around one call of one module, and closed again around those of its children."""

    def __init__(self, ledger: Ledger, kind: tuple[Any, ...]) -> None:
        self._ledger, self._kind = ledger, kind
        self._hooks = _top_saved_tensors_default_hooks(True)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (translate := TRANSLATIONS.get(func)) and not torch.compiler.is_compiling():
            try:
                call = translate(*args, **kwargs)
            except (TypeError, AttributeError, RuntimeError):
                return func(*args, **kwargs)
            # What is checkpointed from inside the module will be computed again without this mode,
            # and must save the same tensors both times. Checkpointing shows by its hooks.
            if _top_saved_tensors_default_hooks(True) != self._hooks:
                call = call._replace(obstacle="the module checkpoints it")
            if (result := attempt(call, self._ledger)) is not None:
                self._ledger.gains[self._kind] = True
                return result
        return func(*args, **kwargs)
