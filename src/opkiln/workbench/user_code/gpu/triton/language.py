"""Run a kernel's Python as Triton's compiler means it.

Triton's interpreter supplies the tile operations. This module adds what it lacks: a loop's variable
is a tensor, `and`, `or`, `not`, `min` and `max` work on blocks, and libdevice exists.
"""

import ast
import builtins
import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from triton.language import core  # noqa: F401 (`_patch_lang` patches the modules that it sees here)
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from opkiln.workbench.user_code.gpu.triton import reductions
from opkiln.workbench.user_code.gpu.triton.accesses import HELPERS, Accesses
from opkiln.workbench.user_code.gpu.triton.builder import CheckedBuilder

_ABSENT = object()
_RANGES = (builtins.range, tl.range)
_semantic = interpreter.interpreter_semantic


class _Helpers:
    """What rewritten code calls."""

    @staticmethod
    def assigned(value: Any) -> Any:
        return _semantic.to_tensor(value.value if isinstance(value, tl.constexpr) else value, False)

    @staticmethod
    def callee(function: Any) -> Any:
        if isinstance(function, tl.constexpr):
            function = function.value
        if function is builtins.min or function is builtins.max:
            return functools.partial(_extreme, function)
        if function is builtins.print:
            return tl.device_print
        if getattr(function, "__module__", "") == libdevice.__name__:
            function = getattr(cuda_libdevice, function.__name__)
        # A function that was imported by name is not the patched one.
        if isinstance(function, types.FunctionType) and tl.core.is_builtin(function):
            return functools.partial(function, _semantic=_semantic)
        return _replacements().get(id(function), function)

    @staticmethod
    def loop(kind: Any, *arguments: Any, **options: Any) -> Any:
        steps = _Helpers.callee(kind)(*arguments, **options)
        if not any(kind is each for each in _RANGES) and kind is not _loop_range:
            return steps
        bounds = (_Helpers.assigned(each) for each in (*arguments, options.get("step", 0)))
        is_wide = any(each.dtype.primitive_bitwidth == 64 for each in bounds if each is not None)
        return (tl.full((), step, tl.int64 if is_wide else tl.int32) for step in steps)

    @staticmethod
    def both(is_and: bool, *operands: Callable[[], Any]) -> Any:
        """Only a constant ends `and` or `or` early. Tensors are combined element by element."""
        tensors = []
        for operand in operands:
            if isinstance(value := operand(), tl.tensor):
                tensors.append(value)
            elif bool(value) != is_and:
                return value
        combine = _semantic.logical_and if is_and else _semantic.logical_or
        return functools.reduce(combine, tensors) if tensors else value

    @staticmethod
    def negated(value: Any) -> Any:
        return _semantic.not_(value) if isinstance(value, tl.tensor) else not value


def _loop_range(arg1: Any, arg2: Any = None, step: Any = None, **_: Any) -> range:
    start, stop = (0, arg1) if arg2 is None else (arg1, arg2)
    return range(start, stop, 1 if step is None else step)


def _extreme(function: Any, *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return function(*values, **options)
    pair = tl.minimum if function is builtins.min else tl.maximum
    return functools.reduce(functools.partial(pair, **options), values)


class _Rewriter(ast.NodeTransformer):
    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = _helper("assigned", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        node.func = _helper("callee", node.func)
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        if isinstance(steps := node.iter, ast.Call):
            node.iter = _helper("loop", steps.func, *steps.args)
            node.iter.keywords = steps.keywords
        return self.generic_visit(node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        nothing = ast.arguments([], [], None, [], [], None, [])
        operands = [ast.Lambda(nothing, value) for value in node.values]
        return _helper("both", ast.Constant(isinstance(node.op, ast.And)), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _helper("negated", node.operand) if isinstance(node.op, ast.Not) else node


def _helper(name: str, *arguments: ast.expr) -> ast.Call:
    function = ast.Attribute(ast.Name(HELPERS, ast.Load()), name, ast.Load())
    return ast.Call(function, list(arguments), [])


def rewritten(kernel: Any) -> Callable[..., Any]:
    return _rewritten(kernel.fn, kernel.src)


@functools.cache
def _rewritten(function: Any, source: str) -> Callable[..., Any]:
    """The helpers reach the new function through a closure, so the user's globals are untouched."""
    lines, first = inspect.getsourcelines(function)
    first += next(i for i, line in enumerate(lines) if line.lstrip().startswith("def "))
    definition = ast.increment_lineno(ast.parse(source), first - 1).body[0]
    assert isinstance(definition, ast.FunctionDef)
    definition.args.defaults, definition.returns = [], None
    for parameter in definition.args.args:
        parameter.annotation = None
    definition.body.insert(0, ast.Expr(ast.Name(HELPERS, ast.Load())))  # It marks our frames.
    captured = {HELPERS: _Helpers, **inspect.getclosurevars(function).nonlocals}
    captured.pop(definition.name, None)
    module: Any = ast.parse(f"def make({', '.join(captured)}): return {definition.name}")
    module.body[0].body.insert(0, _Rewriter().visit(definition))
    made: dict[str, Any] = {}
    code = compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec")
    exec(code, function.__globals__, made)
    result = made["make"](**captured)
    result.__defaults__ = function.__defaults__
    return result


@functools.cache
def _patches() -> list[tuple[Any, str, Any, Any]]:
    """Return each attribute that interpreting changes, with its usual value and its new one."""
    scope = interpreter._patch_lang(_helper)  # Any function of this module would do.
    new = {(owner, name): vars(owner)[name] for owner, name, _ in scope._changes}
    scope.restore()
    for module in (tl, tl.core):
        new[module, "range"] = _loop_range
        new[module, "reduce"] = reductions.reduce
        new[module, "associative_scan"] = reductions.scan
    # Triton's interpreter misses the methods that stand for math functions, such as `x.exp()`.
    for name in vars(tl.math).keys() & vars(tl.tensor).keys():
        if (tl.math, name) in new:
            new[tl.tensor, name] = functools.partialmethod(new[tl.math, name])
    new[tl.tensor, "__index__"] = lambda self: int(self.handle.data.item())
    new[JITFunction, "__call__"] = lambda self, *a, **k: rewritten(self)(*a, **k)
    new[JITFunction, "__get__"] = lambda self, x, _=None: (
        self if x is None else types.MethodType(self, x)
    )
    return [(o, name, vars(o).get(name, _ABSENT), value) for (o, name), value in new.items()]


@functools.cache
def _replacements() -> dict[int, Any]:
    return {id(old): new for owner, _, old, new in _patches() if owner is tl}


@contextlib.contextmanager
def interpreting(accesses: Accesses) -> Iterator[Any]:
    """Patch the language for one launch. The compiler needs it as it was."""
    builder = interpreter.interpreter_builder
    usual = builder.__class__, builder.options
    patches = _patches()
    try:
        for owner, name, _, new in patches:
            setattr(owner, name, new)
        CheckedBuilder.take_over(builder, accesses)
        yield builder
    finally:
        builder.__class__, builder.options = usual
        for owner, name, old, _ in patches:
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)
