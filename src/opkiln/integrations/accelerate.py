"""`opkiln.accelerate` gives each module a subclass whose forward looks for calls to take over.

Calls are found by a TorchFunctionMode, which costs microseconds on every operation. So a module
opens one only for a large input, and stops once it has gained nothing on inputs of that kind. The
module is then idle on them.

Even a `forward` that only passes its arguments on slows a one-token step by some percent. So while
a module is idle, its descendants sleep: they get a class with no `forward` of ours, until the
module is given an input on which it is not idle.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn.utils import parametrize

from opkiln.core import torch_private
from opkiln.core.errors import OpkilnError
from opkiln.integrations.fusion import Fused, fused
from opkiln.integrations.takeover import PLAIN, Ledger, TakeoverMode
from opkiln.integrations.wins import SMALLEST_ON_CPU, SMALLEST_ON_GPU

M = TypeVar("M", bound=nn.Module)

_STATE = "_opkiln"
# PyTorch's other modules call nothing that we have, or have fast paths that a mode turns off.
_OF_PYTORCH = {
    each.forward for each in (nn.Linear, nn.MaxPool2d, nn.RMSNorm, nn.Sigmoid, nn.SiLU, nn.Softmax)
}


class _State(Ledger):
    def __init__(self, fusion: Fused | None) -> None:
        super().__init__()
        self.fusion = fusion
        # This maps each kind of input to the largest size at which no call here or below was taken.
        self.idle_up_to: dict[tuple[Any, ...], int] = {}
        self.descendants_sleep = False
        self._parameters: dict[str, Any] | None = None

    def dtype_of(self, module: nn.Module) -> torch.dtype | None:
        """Return the dtype of the module's first parameter.

        Finding the submodule that owns it is slow, so that is done only once.
        """
        if self._parameters is None:
            self._parameters = next(filter(None, (m._parameters for m in module.modules())), {})
        return getattr(next(iter(self._parameters.values()), None), "dtype", None)

    @property
    def may_sleep(self) -> bool:
        """Tell whether this module's wrapper may be removed while an ancestor is idle.

        The module must have been idle on a floating-point input itself. One that takes token ids,
        or an encoder that decoding skips, may be called directly and so needs its wrapper.

        It must also never have used our kernels while autograd was recording, because activation
        checkpointing may repeat that call and expects the same kernels.
        """
        return any(of_floats for of_floats, *_ in self.idle_up_to) and not self.has_trained


class _Subclasses(NamedTuple):
    """A module class's two subclasses: one with our `forward`, and one with the original's."""

    awake: type[nn.Module]
    asleep: type[nn.Module]


@dataclass(frozen=True)
class Decision:
    """Whether `op` was taken over in a module. If no call of it was, `reason` says why."""

    module: str
    op: str
    taken: bool
    reason: str | None


def accelerate(model: M) -> M:
    """Run `model`'s operations on our kernels where those are known to be faster.

    The model is changed in place, and returned. `acceleration_report` says what was taken over, and
    `restore` undoes the change.
    """
    for _, module in _modules_of(model, "accelerate"):
        if _STATE not in vars(module) and _may_gain(module):
            kind: Any = type(module)
            if not hasattr(kind, "_opkiln_original"):
                module.__class__ = _subclasses(kind).awake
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
    """Report which operations have been taken over so far, and why the others were not.

    A module that has had only small inputs is not listed.
    """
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
    # Such modules rewrite their own classes, or are compiled already.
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
def _subclasses(base: Any) -> _Subclasses:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling() or torch_private.is_jit_tracing()
        ):  # A compiler sees the plain model.
            return base.forward(self, *args, **kwargs)
        x = args[0] if args and type(args[0]) is Tensor else _first_tensor(*args, *kwargs.values())
        if torch_private.torch_function_modes() and isinstance(
            torch_private.current_function_mode(), TakeoverMode
        ):
            with torch_private.without_function_mode():
                return forward(self, *args, **kwargs)
        if (state := vars(self).get(_STATE)) is None or type(x) not in PLAIN or is_compiling():
            return base.forward(self, *args, **kwargs)
        kind = _kind_of(x, self, state)
        is_idle = x.numel() <= state.idle_up_to.get(kind, -1)
        if is_idle != state.descendants_sleep:
            _set_descendants(self, is_idle)
        if is_idle:
            return base.forward(self, *args, **kwargs)
        before = Ledger.taken_by_all
        result = _forward_with_takeover(base.forward, self, state, x, kind, args, kwargs)
        if Ledger.taken_by_all == before:
            state.idle_up_to[kind] = x.numel()
        return result

    def plain_state(self: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in self.__getstate__().items() if name != _STATE}

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        """Pickle the plain model, so that the file opens without opkiln."""
        return object.__new__, (base,), plain_state(self)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        kind = subclasses.awake if type(self) in subclasses else type(self)
        twin = memo[id(self)] = object.__new__(kind)
        twin.__setstate__(copy.deepcopy(plain_state(self), memo))
        if state := vars(self).get(_STATE):
            vars(twin)[_STATE] = _State(state.fusion)
        return twin

    members = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"__reduce_ex__": reduce, "_opkiln_original": base}
    if not hasattr(base, "__deepcopy__"):
        members["__deepcopy__"] = deepcopy
    both = (members | {"forward": forward}, members)
    subclasses = _Subclasses(*(type(base)(base.__name__, (base,), each) for each in both))
    if "forward" in vars(subclasses.asleep):  # Some bases wrap it anew in each subclass.
        del subclasses.asleep.forward
    return subclasses


def _set_descendants(module: nn.Module, sleep: bool) -> None:
    for each in module.modules():
        if (state := vars(each).get(_STATE)) is None:
            continue
        state.descendants_sleep = sleep
        if each is not module and (original := vars(type(each)).get("_opkiln_original")):
            each.__class__ = _subclasses(original)[sleep and state.may_sleep]


def _first_tensor(*values: Any) -> Any:
    for value in values:
        if isinstance(value, (tuple, list, dict)):
            value = _first_tensor(*(value.values() if isinstance(value, dict) else value))
        if isinstance(value, Tensor):
            return value
    return None


def _kind_of(x: Tensor, module: nn.Module, state: _State) -> tuple[Any, ...]:
    """Return everything about a call, except its size, that decides whether it is taken over."""
    dtype = x.dtype
    return (
        dtype.is_floating_point,
        # Token ids do not tell what the model computes in.
        dtype if dtype.is_floating_point else state.dtype_of(module),
        x.device,
        module.training,
        torch.is_grad_enabled(),
        torch_private.is_any_autocast_enabled(),
        torch_private.are_transforms_active(),
        x.is_cuda and torch.backends.cuda.matmul.fp32_precision,
    )


def _forward_with_takeover(
    forward: Callable[..., Any],
    module: nn.Module,
    state: _State,
    x: Tensor,
    kind: tuple[Any, ...],
    args: Any,
    kwargs: Any,
) -> Any:
    """Run a module's forward fused or under a TakeoverMode, unless neither can gain."""
    # A few token ids may become large tensors, so only floats count as small.
    if x.is_floating_point() and x.numel() < (SMALLEST_ON_CPU if x.is_cpu else SMALLEST_ON_GPU):
        return forward(module, *args, **kwargs)
    if state.fusion and len(args) == 1 and not kwargs and state.fusion.holds_for(module):
        return state.fusion.forward(module, state, *args)
    kind = (x.numel().bit_length(), *kind)
    if state.gains.get(kind) is False:
        return forward(module, *args, **kwargs)
    with TakeoverMode(state, kind):
        result = forward(module, *args, **kwargs)
    state.gains.setdefault(kind, False)
    return result
