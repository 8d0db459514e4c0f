"""Make the faster form of a module's forward, without patching anything that others see.

A forward that can be traced runs as its graph, with sites. Another runs its own code, on globals
in which its helper functions have sites. That is how rotary embeddings are reached.
"""

import dis
import functools
import inspect
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from torch import Tensor, nn

from opkiln.integrations import formulas, tracing
from opkiln.integrations.ledger import Ledger
from opkiln.integrations.mode import without_mode
from opkiln.integrations.rewriting import Rewritten, rewritten, signature_of


def faster_forward(forward: Any, ledger: Ledger) -> Callable[..., Any]:
    """Return a function of (the module, *its arguments)."""
    if type(forward) is not FunctionType:
        return lambda module, /, *args, **kwargs: module.forward(*args, **kwargs)
    if inner := getattr(forward, "__wrapped__", None):  # A decorator holds the real one in a cell.
        real = faster_forward(inner, ledger) if type(inner) is FunctionType else inner
        cells = forward.__closure__ or ()
        own = tuple(CellType(real) if each.cell_contents is inner else each for each in cells)
        return tracing.with_globals(forward, forward.__globals__, own)
    traces: dict[Any, Rewritten | None] = {}
    untraced = _with_fast_helpers(forward, ledger)

    @functools.wraps(forward)
    def faster(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        is_simple = not kwargs and len(args) == 1 and type(args[0]) is Tensor
        key = None if is_simple else signature_of(args, kwargs)
        trace = traces.get(key, ...)
        if trace is ... or (trace and not trace.guard(module)):
            trace = traces[key] = rewritten(module, forward, signature_of(args, kwargs))
            if trace:
                ledger.children |= trace.children
                ledger.gains += trace.is_hindered  # The hook may be gone later.
        if trace is None or trace.run is None:
            return untraced(module, *args, **kwargs)
        return without_mode(trace.run, module, ledger, *args, *kwargs.values())

    return faster


class _Helpers(dict[str, Any]):
    """A forward's globals, in which the named helpers run with sites."""

    def __init__(self, real: dict[str, Any], names: set[str], ledger: Ledger) -> None:
        super().__init__({name: real[name] for name in real if name.startswith("__")})
        self.real, self.names, self.ledger = real, names, ledger

    def __missing__(self, name: str) -> Any:
        value = self.real[name]
        helper = name in self.names and _helper_in(value)
        return functools.partial(_call_helper, helper, self.ledger) if helper else value


def _helper_in(value: Any) -> FunctionType | None:
    """Return the function that calling the value would run, if that has a formula."""
    # Hugging Face's `kernels` wraps a function in a module, so that a user can choose another.
    if isinstance(value, nn.Module) and hasattr(type(value), "kernel_layer_name"):
        function, choices = _wrapped_by(own := type(value).forward)
        _, chosen = ((choices and choices.get()) or {}).get(id(value), (None, own))
        if chosen is own and tracing.is_called_plainly(value):
            value = function
    return value if type(value) is FunctionType and _has_formula(value) else None


@functools.cache
def _wrapped_by(forward: FunctionType) -> tuple[Any, Any]:
    variables = inspect.getclosurevars(forward)
    return variables.nonlocals.get("func"), variables.globals.get("_ACTIVE_KERNEL_FUNCS")


def _with_fast_helpers(forward: FunctionType, ledger: Ledger) -> Callable[..., Any]:
    real = forward.__globals__
    names = {name for name in _only_called(forward.__code__) if _helper_in(real.get(name))}
    return tracing.with_globals(forward, _Helpers(real, names, ledger)) if names else forward


@functools.cache
def _only_called(code: CodeType) -> set[str]:
    """Name the globals that the code calls and uses in no other way, unless it writes to any."""
    steps = [step for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    if any(step.opname != "LOAD_GLOBAL" for step in steps):
        return set()
    # The lowest bit of the instruction's argument is set if a call follows.
    others = {step.argval for step in steps if not (step.arg or 0) & 1}
    return {step.argval for step in steps} - others


@functools.lru_cache(256)
def _has_formula(function: FunctionType) -> bool:
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    trace = tracing.traced(None, function, (...,) * required, {})
    return bool(trace and any(map(formulas.match_ending_at, trace.graph.nodes)))


def _call_helper(function: FunctionType, ledger: Ledger, /, *args: Any, **kwargs: Any) -> Any:
    found = rewritten(None, function, signature_of(args, kwargs))
    if found is None or found.run is None:
        return function(*args, **kwargs)
    return without_mode(found.run, None, ledger, *args, *kwargs.values())
