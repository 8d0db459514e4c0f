"""Trace a forward into an FX graph, with a guard that says for which modules the graph holds.

The code runs on proxies, and sees stand-ins for its module and its globals. These hand out only
what cannot have a side effect, and note each value that they hand out. Code that needs anything
else, or that branches on a tensor, is not traced. A child that takes one tensor is traced into the
graph if it can be, and has no hook. Other children stay calls.
"""

import dis
import functools
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, fx, nn

from opkiln.core import torch_private
from opkiln.core.torch_private import CALL_IMPL
from opkiln.integrations import rules

INTERCEPTOR = "_opkiln"  # the attribute in which an accelerated module keeps its state
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")
_NAMES_OF_PROXIES = ("node", "tracer", "root", "attr", "keys")


class _UntraceableError(Exception):
    pass


def is_called_plainly(module: nn.Module) -> bool:
    """Tell whether calling the module would run its class's `forward`, and no hook."""
    return not ("forward" in module.__dict__ or torch_private.has_hooks(module))


def _may_skip_call(module: nn.Module) -> bool:
    """It must be accelerated too, and not compiled."""
    own = module.__dict__
    ours = own.get(INTERCEPTOR)
    return ours is not None and own.get(CALL_IMPL, ours) is ours and is_called_plainly(module)


class Trace:
    """`graph` takes the arguments in order. `conditions` are expressions of `self` and `values`."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.tracer = _Tracer(self.graph)
        self._stand_ins: dict[int, Any] = {}  # One value has one, so that code may compare them.
        self.conditions: list[str] = []
        self.values: list[Any] = []
        self.children: set[str] = set()  # the paths of those that were traced in
        self.is_hindered = False  # whether a hook or a patch has kept a child out

    def require(self, expression: str, relation: str, value: Any) -> None:
        self.conditions.append(f"({expression}) {relation} {self.named(value)}")

    def named(self, value: Any) -> str:
        """Return an expression that gives the value."""
        if not any(value is each for each in self.values):
            self.values.append(value)
        return f"values[{[each is value for each in self.values].index(True)}]"

    def guard(self) -> Callable[[Any], bool]:
        source = " and ".join(dict.fromkeys(self.conditions)) or "True"
        holds = eval(f"lambda self: {source}", {"values": self.values})

        def guard(module: Any) -> bool:
            try:
                return holds(module)
            except (AttributeError, KeyError, RuntimeError):  # A part is gone, or is a tensor now.
                return False

        return guard

    def lifted(self, value: Any, expression: str) -> Any:
        """Return what the traced code may have in place of a value that `expression` gives."""
        if rules.frozen(value) is not NotImplemented and not isinstance(value, list):
            self.require(expression, "==", value)
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = self._stand_in(value)
        self.require(expression, "is", value)
        return self._stand_ins[id(value)]

    def _stand_in(self, value: Any) -> Any:
        if value is math:
            return value
        if isinstance(value, ModuleType) and _is_pytorchs(value.__name__):
            return _Namespace(self, value)
        is_partial = type(value) is functools.partial and not value.args
        if is_partial and rules.frozen([*value.keywords.values()]) is not NotImplemented:
            return functools.partial(self._stand_in(value.func), **value.keywords)
        if isinstance(value, (FunctionType, BuiltinFunctionType)):
            if not _is_pytorchs(value.__module__ or ""):
                return self.confined(value)
            if getattr(sys.modules[value.__module__], value.__name__) is value:  # FX names it so.
                return functools.partial(self._record, value)
        raise _UntraceableError

    def _record(self, function: Any, /, *args: Any, **kwargs: Any) -> fx.Proxy:
        if not any(isinstance(x, fx.Proxy) for x in torch_private.tree_leaves((args, kwargs))):
            raise _UntraceableError
        return self.tracer.create_proxy("call_function", function, args, kwargs)

    def confined(self, function: Any) -> Callable[..., Any]:
        """Return the function with stand-ins for its globals, and with no builtins."""
        if not isinstance(function, FunctionType) or not _is_simple(function.__code__):
            raise _UntraceableError
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if rules.frozen(defaults) is NotImplemented or list in map(type, defaults):
            raise _UntraceableError
        return with_globals(function, _Globals(self, function.__globals__))


def with_globals(
    function: FunctionType, namespace: dict[str, Any], closure: Any = None
) -> FunctionType:
    code, cells = function.__code__, closure or function.__closure__
    twin = FunctionType(code, namespace, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _is_pytorchs(name: str) -> bool:
    return name.partition(".")[0] == "torch"


class _Globals(dict[str, Any]):
    def __init__(self, trace: Trace, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={})
        self.trace, self.real = trace, real

    def __missing__(self, name: str) -> Any:
        return self.trace.lifted(self.real[name], f"{self.trace.named(self.real)}[{name!r}]")


class _Namespace:
    """Stands for `torch`, or for one of its modules."""

    def __init__(self, trace: Trace, real: ModuleType) -> None:
        self._trace, self._real = trace, real

    def __getattr__(self, name: str) -> Any:
        trace = self._trace
        return trace.lifted(getattr(self._real, name), f"{trace.named(self._real)}.{name}")


class _Proxy(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        return _Attribute(self, name)

    def __iter__(self) -> Iterator[fx.Proxy]:
        """Only `a, b = x` tells the length. FX's own method puts its callers in a cycle."""
        caller = sys._getframe(1)
        (step,) = (s for s in dis.get_instructions(caller.f_code) if s.offset == caller.f_lasti)
        if step.opname != "UNPACK_SEQUENCE":
            raise _UntraceableError
        return iter([self[at] for at in range(step.argval)])  # type: ignore[index]


class _Attribute(_Proxy, fx.proxy.Attribute):
    """FX reads an attribute where it is first used, but a call before that may have changed it."""

    def __init__(self, root: fx.Proxy, name: str) -> None:
        fx.proxy.Attribute.__init__(self, root, name)
        self._read_after = next(iter(reversed(root.node.graph.nodes)))

    @property
    def node(self) -> Any:  # type: ignore[override]
        with self._read_after.graph.inserting_after(self._read_after):
            return super().node


class _Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Weight(_Proxy):
    """Stands for a module's tensor. Its dtype is known, so code may branch on that."""

    read_dtype: Callable[[], torch.dtype]

    @property
    def dtype(self) -> torch.dtype:
        return self.read_dtype()


class _Module:
    """Stands for a module, which `expression` gives and which FX knows by `path`."""

    def __init__(self, trace: Trace, module: nn.Module, expression: str, path: str) -> None:
        # A trace is full of cycles, which must not keep a model's memory until a collection.
        self.__dict__["_parts"] = trace, weakref.ref(module), expression, path

    def __getattr__(self, name: str) -> Any:
        trace, alive, expression, path = self._parts
        module = alive()
        path, own = f"{path}.{name}".lstrip("."), vars(module)
        trace.require(f"type({expression})", "is", type(module))
        table = next((each for each in torch_private.MEMBER_TABLES if name in own[each]), None)
        if table is None and name not in own:
            method = inspect.getattr_static(module, name)
            trace.require(f"type({expression}).{name}", "is", method)
            trace.require(f"{name!r} in vars({expression})", "is", False)
            return functools.partial(trace.confined(method), self)
        value = own[table][name] if table else own[name]
        expression += f".{table}[{name!r}]" if table else f".{name}"
        if isinstance(value, nn.Module):
            trace.require(f"type({expression})", "is", type(value))
            return _Module(trace, value, expression, path)
        if not isinstance(value, Tensor):
            return trace.lifted(value, expression)
        trace.require(expression, "is not", None)
        weight = _Weight(trace.graph.get_attr(path), trace.tracer)
        weight.read_dtype = functools.partial(trace.lifted, value.dtype, f"{expression}.dtype")
        return weight

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace, alive, expression, path = self._parts
        if _is_traceable(module := alive(), args, kwargs):
            may_skip = _may_skip_call(module)
            trace.require(f"{trace.named(_may_skip_call)}({expression})", "is", may_skip)
            trace.is_hindered |= not may_skip
            if may_skip:
                trace.children.add(path)
                before = {*trace.graph.nodes}
                result = self.forward(*args, **kwargs)
                for node in {*trace.graph.nodes} - before:
                    node.meta.setdefault("child", path)
                return result
        # By default the result is named after the child, which may be called "self".
        return trace.tracer.create_proxy("call_module", path, args, kwargs, name="result")


def _is_traceable(module: nn.Module, args: Any, kwargs: Any) -> bool:
    if len(args) != 1 or kwargs or not isinstance(args[0], fx.Proxy):
        return False
    is_ordinary = type(module).__call__ is nn.Module.__call__
    return is_ordinary and traced(module, type(module).forward, (...,), {}) is not None


def signature(values: Any) -> tuple[Any, ...]:
    """Keep the arguments that a trace is specialised for, and put `...` for the others."""
    return tuple(
        [each if each is None or each is True or each is False else ... for each in values]
    )


def traced(module: nn.Module | None, function: Any, args: Any, kwargs: Any) -> Trace | None:
    """Trace a module's `forward`, or a plain function, on arguments as `signature` gives them."""
    trace = Trace()

    def argument(position: int, value: Any) -> Any:
        proxy = trace.tracer.create_proxy("placeholder", f"argument_{position}", (), {})
        return proxy if value is ... else value

    values = list(map(argument, range(len(args) + len(kwargs)), (*args, *kwargs.values())))
    named = dict(zip(kwargs, values[len(args) :], strict=True))
    own = () if module is None else (_Module(trace, module, "self", ""),)
    try:
        result = trace.confined(function)(*own, *values[: len(args)], **named)
        trace.graph.output(trace.tracer.create_arg(result))
    except Exception:  # The model's code may fail on stand-ins in any way. It then runs as it is.
        return None
    return trace


@functools.cache
def _is_simple(code: CodeType) -> bool:
    """Tell whether the code is free of what a graph would get wrong without an error.

    A proxy would turn `x += y` into a sum that leaves x as it was, and it is never None. So only
    what a trace is specialised for may be compared with None: an argument, or a module's attribute.
    """
    if code.co_freevars or code.co_cellvars or code.co_exceptiontable:
        return False
    if any(name.startswith("__") or name in _NAMES_OF_PROXIES for name in code.co_names):
        return False
    steps = list(dis.get_instructions(code))
    stored = {
        name
        for step in steps
        if "STORE_FAST" in step.opname
        for name in torch_private.tree_leaves(step.argval)
    }
    arguments = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - stored
    for at, step in enumerate(steps):
        if step.opname in _WRITES or (step.opname == "BINARY_OP" and step.argrepr.endswith("=")):
            return False
        if step.opname.startswith("MATCH_"):
            return False
        if step.opname == "IS_OP" or step.opname.endswith("_NONE"):
            before = [each for each in steps[:at] if each.opname != "EXTENDED_ARG"]
            if step.opname == "IS_OP" and before.pop().argval is not None:
                return False
            is_of_self = before[-1].opname == "LOAD_ATTR"
            while before[-1].opname == "LOAD_ATTR":
                before.pop()
            allowed = arguments & {"self"} if is_of_self else arguments
            is_variable = before[-1].opname.startswith("LOAD_FAST") and not step.is_jump_target
            if not (is_variable and before[-1].argval in allowed):
                return False
    return True
