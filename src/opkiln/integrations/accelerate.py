"""`opkiln.accelerate`: give each module a subclass whose forward looks for calls to take over.

A mode around a whole model costs microseconds on every operation. So a module opens one only for a
large input, and only until it has been seen to gain nothing on inputs of that kind.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _is_tracing, _len_torch_function_stack
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils import parametrize
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from opkiln.core.errors import OpkilnError
from opkiln.integrations.fusion import Fused, fused
from opkiln.integrations.takeover import PLAIN, Ledger, Watch
from opkiln.integrations.wins import SMALLEST_ON_CPU, SMALLEST_ON_GPU

M = TypeVar("M", bound=nn.Module)

_STATE = "_opkiln"
# PyTorch's other modules call nothing that we have, or have fast paths that a mode would end.
_OF_PYTORCH = {each.forward for each in (nn.Linear, nn.MaxPool2d, nn.Sigmoid, nn.SiLU, nn.Softmax)}


class _State(Ledger):
    def __init__(self, fusion: Fused | None) -> None:
        super().__init__()
        self.fusion = fusion


@dataclass(frozen=True)
class Decision:
    """`reason` says why PyTorch kept `op` in that module. It is None if any call was taken."""

    module: str
    op: str
    taken: bool
    reason: str | None


def accelerate(model: M) -> M:
    """Run `model`'s operations on our kernels where those are known to be faster. It is in place.

    `acceleration_report` says what was taken, and `restore` undoes it.
    """
    for _, module in _modules_of(model, "accelerate"):
        if _STATE not in vars(module) and _may_gain(module):
            kind: Any = type(module)
            if not hasattr(kind, "_opkiln_original"):
                module.__class__ = _subclass(kind)
            vars(module)[_STATE] = _State(fused(module, _own_forward(module)))
    return model


def restore(model: M) -> M:
    """Undo `accelerate`, in place."""
    for _, module in _modules_of(model, "restore"):
        vars(module).pop(_STATE, None)
        # If the class has been subclassed since, as FSDP does, ours stays under it, idle.
        module.__class__ = vars(type(module)).get("_opkiln_original", type(module))
    return model


def acceleration_report(model: nn.Module) -> list[Decision]:
    """What was taken and what was left, so far. A module with only small inputs is not listed."""
    return [
        Decision(name, op, reason is None, reason)
        for name, module in _modules_of(model, "acceleration_report")
        for op, reason in vars(module).get(_STATE, Ledger()).reasons.items()
    ]


def _modules_of(model: nn.Module, caller: str) -> Iterable[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise OpkilnError(f"{caller}: model must be a torch.nn.Module, got {type(model).__name__}")
    return model.named_modules()


def _may_gain(module: nn.Module) -> bool:
    # These rewrite their own classes, or are compiled already.
    if isinstance(module, (torch.jit.ScriptModule, torch.fx.GraphModule)):
        return False
    if "forward" in vars(module) or parametrize.is_parametrized(module):
        return False
    forward = _own_forward(module)
    owner = getattr(forward, "__module__", None) or ""
    return forward in _OF_PYTORCH or not owner.startswith(("torch.", "opkiln.nn"))


def _own_forward(module: nn.Module) -> Any:
    return getattr(type(module), "_opkiln_original", type(module)).forward


@functools.cache
def _subclass(base: Any) -> type[nn.Module]:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _is_tracing():  # a compiler sees the plain model
            return base.forward(self, *args, **kwargs)
        x = args[0] if args and type(args[0]) is Tensor else _first_tensor(*args, *kwargs.values())
        if _len_torch_function_stack() and isinstance(_get_current_function_mode(), Watch):
            with _pop_mode_temporarily():
                return forward(self, *args, **kwargs)
        # A few token numbers may become large tensors, so only floats count as small.
        if type(x) not in PLAIN or (
            x.numel() < (SMALLEST_ON_CPU if x.is_cpu else SMALLEST_ON_GPU) and x.is_floating_point()
        ):
            return base.forward(self, *args, **kwargs)
        return _closely(base.forward, self, x, args, kwargs)

    def plain_state(self: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in self.__getstate__().items() if name != _STATE}

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """A pickle holds the plain model, so it opens with no opkiln."""
        return object.__new__, (base,), plain_state(self)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(plain_state(self), memo))
        if state := vars(self).get(_STATE):
            vars(twin)[_STATE] = _State(state.fusion)
        return twin

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": forward, "__reduce_ex__": reduce, "_opkiln_original": base}
    if not hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = deepcopy
    return type(base)(base.__name__, (base,), members)


def _first_tensor(*values: Any) -> Any:
    for value in values:
        if isinstance(value, (tuple, list, dict)):
            value = _first_tensor(*(value.values() if isinstance(value, dict) else value))
        if isinstance(value, Tensor):
            return value
    return None


def _closely(
    forward: Callable[..., Any], module: nn.Module, x: Tensor, args: Any, kwargs: Any
) -> Any:
    state: _State | None = vars(module).get(_STATE)
    if state is None or is_compiling():
        return forward(module, *args, **kwargs)
    if state.fusion and len(args) == 1 and not kwargs and state.fusion.holds_for(module):
        return state.fusion.forward(module, state, *args)
    kind = (
        x.numel().bit_length(),
        x.dtype,
        x.device,
        module.training,
        torch.is_grad_enabled(),
        torch._C._is_any_autocast_enabled(),
        torch._C._are_functorch_transforms_active(),
        x.is_cuda and torch.backends.cuda.matmul.fp32_precision,
    )
    if state.gains.get(kind) is False:
        return forward(module, *args, **kwargs)
    with Watch(state, kind):
        result = forward(module, *args, **kwargs)
    state.gains.setdefault(kind, False)
    return result
