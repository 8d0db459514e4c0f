"""Trace a module's forward into an FX graph.

Only straight-line code that names nothing but the module's own parts and a few of PyTorch's
functions is traced, so tracing has no side effects and misses none.
"""

import dis
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from torch import fx, nn

_HARMLESS_NAMES = {
    *("F", "functional", "nn", "torch"),
    *("chunk", "mean", "mul", "pow", "rsqrt", "silu", "square"),
    *("dtype", "float", "float32", "to", "type_as"),
}


def traced(module: nn.Module, forward: Any) -> fx.Graph | None:
    if not isinstance(forward, FunctionType):
        return None
    code = forward.__code__
    if code.co_argcount != 2 or code.co_kwonlyargcount or code.co_freevars:
        return None
    numbers = [name for name, value in vars(module).items() if type(value) is float]
    values = {*module._parameters, *numbers} & {*code.co_names}
    if code.co_exceptiontable or {*code.co_names} - {*module._modules, *values, *_HARMLESS_NAMES}:
        return None
    if any(map(_jumps_or_writes, dis.get_instructions(code))):
        return None
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def child(name: str) -> Callable[..., fx.Proxy]:
        return lambda *args, **kwargs: tracer.create_proxy("call_module", name, args, kwargs)

    x = tracer.create_proxy("placeholder", "x", (), {})
    stand_in = SimpleNamespace(
        **{name: child(name) for name in module._modules},
        **{name: tracer.create_proxy("get_attr", name, (), {}) for name in sorted(values)},
    )
    try:
        graph.output(tracer.create_arg(forward(stand_in, x)))
    except Exception:  # A forward that cannot be traced, for any reason, is left as it is.
        return None
    return graph


def _jumps_or_writes(instruction: dis.Instruction) -> bool:
    """Tell whether an instruction branches or writes, which a graph cannot represent.

    Tracing would turn `x += y` into an addition that leaves x as it was.
    """
    is_in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    return is_in_place or instruction.opcode in dis.hasjrel or instruction.opname == "STORE_ATTR"
