"""What runs when an accelerated module is called.

The first call of each kind *scouts*: it tries everything, and keeps the `Route` that was of use.
That choice is never revised, so a checkpointed call is repeated with the same kernels. Even
passing a call on costs a small model some percent. So after scouting, the descendants that had
nothing to gain are disarmed, until an ancestor scouts again.
"""

import enum
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from opkiln.core import torch_private
from opkiln.core.torch_private import CALL_IMPL
from opkiln.integrations.forwards import faster_forward
from opkiln.integrations.ledger import Ledger, alike, is_ordinary
from opkiln.integrations.loss import with_our_loss
from opkiln.integrations.mode import TakeoverMode, current_mode, without_mode
from opkiln.integrations.tracing import INTERCEPTOR

_forward_ad, _LEVEL = torch_private.variable("forward_ad_level")
_plain_call = torch_private.call_with_hooks
# For a smaller input than this, a module's calls are not intercepted one by one.
SMALLEST_ON_GPU = 2**19
_NEVER: Any = (None, None, None)


class Route(enum.Enum):
    IDLE = enum.auto()  # Nothing is taken here or below.
    PLAIN = enum.auto()  # Only descendants gain.
    SITES = enum.auto()  # The forward, or a helper of it, is rewritten.
    MODE = enum.auto()  # Its calls are also intercepted one by one.


class _Scouting(threading.local):
    # Those that ran under the outermost scout, each with whether it was anything but idle.
    called: list[tuple["Interceptor", bool]] | None = None


_scouting = _Scouting()


class Interceptor:
    """It holds its module weakly, so that a model is freed as soon as the last name for it goes."""

    def __init__(self, module: nn.Module) -> None:
        self.module: Callable[[], Any] = weakref.ref(module)
        self.ledger, self.fuses_loss = Ledger(), False
        self._last = _NEVER  # a test for the last call's input, that call's flags, and its route
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._forwards: dict[Any, Callable[..., Any]] = {}
        self._stays_armed = False
        self._idlers: set[Interceptor] = set()  # descendants that stay armed, for other inputs

    def arm(self) -> None:
        """A module that has been compiled in place is left so."""
        own = getattr(self.module(), "__dict__", {})
        if own.get(CALL_IMPL) is None and own.get(INTERCEPTOR) is self:
            own[CALL_IMPL] = self

    def fuse_loss(self, fuses: bool) -> None:
        if fuses != self.fuses_loss:
            self.fuses_loss, self._routes, self._last = fuses, {}, _NEVER

    def disarm(self) -> bool:
        """Tell whether the module was armed."""
        own = getattr(self.module(), "__dict__", {})
        return own.get(CALL_IMPL) is self and bool(own.pop(CALL_IMPL, None))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """This runs for each layer at each step, so every line here shows."""
        module = self.module()
        if is_dynamo_compiling():  # A compiler sees the plain model.
            return _plain_call(module, *args, **kwargs)
        if torch_private.torch_function_modes() and (mode := current_mode()):
            mode.entered.append(self)
            return without_mode(self.__call__, *args, **kwargs)
        x = args[0] if args and type(args[0]) is Tensor else _first_tensor(*args, *kwargs.values())
        flags = (
            module.training,
            kwargs.get("labels") is None,
            torch.is_grad_enabled(),
            torch_private.matmul_precision("cuda", "matmul"),
            _forward_ad[_LEVEL],
        )
        is_alike, last_flags, route = self._last
        if not (flags == last_flags and is_alike(x)):
            if not is_ordinary(x) or _is_watched():
                return _plain_call(module, *args, **kwargs)
            kind = _kind_of(module, x, flags)
            if kind not in self._routes:
                return self._scout(module, x, kind, args, kwargs)
            route = self._routes[kind]
            if x.is_floating_point():
                self._last = alike(x), flags, route
        if _scouting.called is not None:
            _scouting.called.append((self, route is not Route.IDLE))
        if route is Route.IDLE or route is Route.PLAIN:
            # Checkpointing may repeat a part of a training step, which then decides for itself.
            if route is Route.IDLE and self._idlers and not (module.training or flags[2]):
                return self._call_disarmed(module, args, kwargs)
            return _plain_call(module, *args, **kwargs)
        mode = TakeoverMode(self.ledger) if route is Route.MODE else None
        return self._call(module, mode, args, kwargs)

    def _call_disarmed(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Descendants that gain on a prompt would otherwise slow each decoding step."""
        disarmed = [each for each in self._idlers if each.disarm()]
        try:
            return _plain_call(module, *args, **kwargs)
        finally:
            for each in disarmed:
                each.arm()

    def _scout(self, module: nn.Module, x: Tensor, kind: Any, args: Any, kwargs: Any) -> Any:
        is_outermost = _scouting.called is None
        if is_outermost:
            for _, each in interceptors_in(module):
                each.arm()
        called = _scouting.called = [] if _scouting.called is None else _scouting.called
        gains, first = self.ledger.gains, len(called)
        mode = TakeoverMode(self.ledger) if _is_worth_a_mode(module, x) else None
        try:
            result = self._call(module, mode, args, kwargs)
        finally:
            if is_outermost:
                _scouting.called = None

        route = Route.PLAIN if any(is_busy for _, is_busy in called[first:]) else Route.IDLE
        if mode and mode.gains:
            route = Route.MODE
            for child in mode.entered:  # They must close the mode for their own forward.
                child._stays_armed = True
        elif self.ledger.gains > gains or self.fuses_loss:
            route = Route.SITES
        self._routes[kind] = route
        # One that takes token ids may be called directly, and one that is checkpointed will be.
        is_entry = is_outermost or not x.is_floating_point()
        is_checkpointed = torch_private.saved_tensors_hooks(True) is not None
        self._stays_armed |= route in (Route.SITES, Route.MODE) or is_entry or is_checkpointed
        if children := self.ledger.children:
            called += [(each, False) for name, each in interceptors_in(module) if name in children]
        if not is_outermost:
            called.append((self, route is not Route.IDLE))
            return result
        for each, _ in called:
            if not each._stays_armed:
                each.disarm()
            elif route is Route.IDLE:
                self._idlers.add(each)
        return result

    def _call(self, module: Any, mode: TakeoverMode | None, args: Any, kwargs: Any) -> Any:
        own = module.__dict__
        # A patched forward is not ours to rewrite, and global hooks must fire for every child.
        if "forward" in own or torch_private.has_global_hooks():
            return self._run(module, mode, functools.partial(_plain_call, module), args, kwargs)
        if not torch_private.has_hooks(module):
            return self._forward(module, mode, args, kwargs)

        # PyTorch reads `forward` before it runs any hook, so ours is there only for that moment.
        def forward(*args: Any, **kwargs: Any) -> Any:
            _withdraw(own)
            return self._forward(module, mode, args, kwargs)

        own["forward"] = _Temporary(forward)
        try:
            return _plain_call(module, *args, **kwargs)
        finally:
            _withdraw(own)

    def _forward(self, module: Any, mode: TakeoverMode | None, args: Any, kwargs: Any) -> Any:
        forward = type(module).forward
        if (faster := self._forwards.get(forward)) is None:
            faster = self._forwards[forward] = faster_forward(forward, self.ledger)
        if mode is None and "labels" not in kwargs:
            return faster(module, *args, **kwargs)
        return self._run(module, mode, functools.partial(faster, module), args, kwargs)

    def _run(self, module: Any, mode: Any, function: Any, args: Any, kwargs: Any) -> Any:
        def run() -> Any:
            if mode is None:
                return function(*args, **kwargs)
            with mode:
                return function(*args, **kwargs)

        if kwargs.get("labels") is None:
            return run()
        return with_our_loss(module, self.ledger, self.fuses_loss, run)


def interceptors_in(model: nn.Module) -> Iterator[tuple[str, Interceptor]]:
    for name, module in model.named_modules():
        if interceptor := vars(module).get(INTERCEPTOR):
            yield name, interceptor


def _is_worth_a_mode(module: nn.Module, x: Tensor) -> bool:
    """A few token ids may become large tensors, so only floats count as small."""
    if x.is_floating_point() and x.numel() < (Ledger.smallest if x.is_cpu else SMALLEST_ON_GPU):
        return False
    # PyTorch's own modules have fast paths that a mode turns off.
    return not getattr(type(module).forward, "__module__", "").startswith("torch.")


class _Temporary(functools.partial[Any]):
    pass


def _withdraw(attributes: dict[str, Any]) -> None:
    if type(attributes.get("forward")) is _Temporary:
        del attributes["forward"]


def _is_watched() -> bool:
    """Tracers, transforms and dispatch modes see the plain model."""
    return bool(
        torch_private.dispatch_modes()
        or torch_private.is_jit_tracing()
        or torch_private.are_transforms_active()
        or _forward_ad[_LEVEL] >= 0
        or is_compiling()
    )


def _first_tensor(*values: Any) -> Any:
    for value in values:
        if isinstance(value, (tuple, list, dict)):
            value = _first_tensor(*(value.values() if isinstance(value, dict) else value))
        if isinstance(value, Tensor):
            return value
    return None


def _kind_of(module: nn.Module, x: Tensor, flags: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return what a route is kept for.

    On a GPU it ignores whether autograd records, since our kernels there may draw dropout, and
    reentrant checkpointing must draw the same with autograd and without.
    """
    is_training, has_no_labels, records, precision, _ = flags
    return (
        x.numel().bit_length(),
        # Token ids do not tell what the model computes in.
        x.dtype if x.is_floating_point() else next(module.parameters(), x).dtype,
        x.device,
        is_training,
        has_no_labels,
        x.is_cpu and records,
        x.is_cuda and precision,
        torch_private.is_any_autocast_enabled(),
    )
