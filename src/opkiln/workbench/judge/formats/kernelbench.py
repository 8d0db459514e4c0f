"""KernelBench's format: a file with `Model`, `get_inputs` and `get_init_inputs`.

A problem is shrunk by rewriting the numbers that it assigns at its top level. It is then run again,
so whatever it derives from them follows. A solution's copies of those numbers are rewritten too.
"""

import ast
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opkiln.core.errors import CompileError, OpkilnError
from opkiln.sim.staging import read_source
from opkiln.workbench.judge.formats.format import (
    Function,
    Plan,
    Sizes,
    Trial,
    halvings,
    work_of,
)
from opkiln.workbench.support.tensors import tensors_in
from opkiln.workbench.user_code.scripts import import_file

_NEEDED = ("Model", "get_inputs", "get_init_inputs")
_ARITHMETIC = (ast.Constant, ast.BinOp, ast.Mult, ast.Add, ast.Sub, ast.Pow, ast.LShift)
_MOST_WORK_UNSHRUNK = 1 << 28


def _numbers(tree: ast.Module) -> Iterator[tuple[str, int, ast.expr]]:
    """Yield each whole number that the top level assigns, with a name such as `shape[1]`."""

    def visit(name: str, value: ast.expr) -> Iterator[tuple[str, int, ast.expr]]:
        if isinstance(value, (ast.Tuple, ast.List)):
            for at, item in enumerate(value.elts):
                yield from visit(f"{name}[{at}]", item)
        elif all(isinstance(node, _ARITHMETIC) for node in ast.walk(value)):
            number = eval(compile(ast.Expression(value), "", "eval"))
            if type(number) is int:
                yield name, number, value

    for statement in tree.body:
        if isinstance(statement, (ast.Assign, ast.AnnAssign)) and (value := statement.value):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            pairs = [(target, value)]
            if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
                pairs = list(zip(target.elts, value.elts, strict=False))
            for each, item in pairs:
                yield from visit(ast.unparse(each), item)


def _used_by(tree: ast.Module, function: str) -> set[str]:
    """Return the top-level names that a function reads, directly or through other names."""

    def names(node: ast.AST, context: type) -> set[str]:
        found = (each for each in ast.walk(node) if isinstance(each, ast.Name))
        return {each.id for each in found if isinstance(each.ctx, context)}

    used = {function}
    for statement in [*reversed(tree.body)] * 2:
        defined = {statement.name} if hasattr(statement, "name") else names(statement, ast.Store)
        used |= names(statement, ast.Load) if defined & used else set()
    return used


@dataclass(frozen=True)
class KernelBench:
    path: Path
    may_change_inputs = False

    @staticmethod
    def at(path: Path) -> "KernelBench":
        """Check the file without running it."""
        tree = _parsed(path)
        defined = {getattr(node, "name", getattr(node, "id", "")) for node in ast.walk(tree)}
        if missing := [name for name in _NEEDED if name not in defined]:
            raise OpkilnError(
                f"{path} is no problem in KernelBench's format: it lacks {', '.join(missing)}; "
                "give the problem first and the solution second"
            )
        return KernelBench(path)

    def files(self) -> list[Path]:
        return [self.path]

    @functools.cached_property
    def _own_sizes(self) -> dict[str, int]:
        return {name: number for name, number, _ in _numbers(_parsed(self.path))}

    def published(self) -> tuple[Sequence[Sizes], Sequence[Sizes]]:
        return [{}], [{}]

    def _shrinkings(self) -> list[Sizes]:
        """Shrink first what a solution is least likely to count on, and the weights last."""
        tree, own = _parsed(self.path), self._own_sizes
        of_inputs, of_weights = (_used_by(tree, name) for name in _NEEDED[1:])
        weights = [name for name in own if name.partition("[")[0] in of_weights]
        free = [name for name in own if name.partition("[")[0] in of_inputs - of_weights]
        batch = [name for name in free if "batch" in name.lower()]
        steps = [own]
        for names, least in ((batch, 4), (free, 16), (weights, 16), (batch, 2), (free, 8)):
            steps += halvings(steps[-1], names, least)
        return [{name: n for name, n in step.items() if n != own[name]} for step in steps]

    def plan(self, most_work: int) -> Plan:
        chosen, failure = None, None
        for sizes in reversed(self._shrinkings()):
            try:
                work = work_of(self, sizes, _MOST_WORK_UNSHRUNK if chosen is None else most_work)
            except Exception as error:  # Some sizes must agree in a way that nothing declares.
                failure = error
                continue
            if work == math.inf:
                break
            chosen = sizes
        if chosen is None:
            if failure and not sizes:
                raise failure
            raise OpkilnError(
                f"{self.path} is too large to simulate, and has no size to shrink; "
                "give its sizes names at the top level of the file"
            )
        changes = ", ".join(f"{name} {self._own_sizes[name]} to {n}" for name, n in chosen.items())
        left_out = [f"its own size: it was shrunk for the simulator, {changes}"] * bool(chosen)
        return Plan([chosen], left_out, bool(chosen))

    def label(self, sizes: Sizes) -> str:
        return ", ".join(f"{name}={n}" for name, n in sizes.items()) or "its own size"

    def _run(self, path: Path, sizes: Sizes, names: dict[str, Any]) -> dict[str, Any]:
        tree = _parsed(path)
        new = {
            node: ast.copy_location(ast.Constant(sizes[name]), node)
            for name, number, node in _numbers(tree)
            if name in sizes and number == self._own_sizes[name]
        }

        class Rewriter(ast.NodeTransformer):
            def visit(self, node: Any) -> Any:
                return new.get(node) or self.generic_visit(node)

        return vars(import_file(path, tree=Rewriter().visit(tree), names=names))

    @functools.cached_property
    def _loaded(self) -> dict[tuple[Path, str], dict[str, Any]]:
        return {}

    def _names(self, path: Path, sizes: Sizes, is_solution: bool = False) -> dict[str, Any]:
        if (key := (path, f"{sizes} {is_solution}")) not in self._loaded:
            # A solution may use the problem's names. It gets a copy that nothing else reads.
            given = self._run(self.path, sizes, {}) if is_solution else {}
            self._loaded[key] = self._run(path, sizes, given)
        return self._loaded[key]

    def inputs(self, trial: Trial) -> Sequence[Any]:
        get_inputs = self._names(self.path, trial.sizes)["get_inputs"]
        with torch.device("cuda"):
            return list(get_inputs())

    def _built(self, model: Any, trial: Trial) -> Function:
        torch.manual_seed(trial.weights_seed)
        arguments = self._names(self.path, trial.sizes)["get_init_inputs"]()
        torch.manual_seed(trial.weights_seed)
        built = model(*arguments).cuda()
        for module in built.modules() if trial.without_dropout else ():
            if module is built or "Dropout" in type(module).__name__:
                module.training = False
        return built

    def reference(self, trial: Trial) -> Function:
        return self._built(self._names(self.path, trial.sizes)["Model"], trial)

    def solution(self, path: Path, trial: Trial) -> Function:
        self._names(self.path, trial.sizes)
        if not (model := self._names(path, trial.sizes, True).get("ModelNew")):
            raise CompileError(f"{path}: error: there is no class ModelNew")
        return self._built(model, trial)

    def site_complaint(self, trial: Trial, got: Any, wanted: Any) -> str | None:
        for x, y in zip(tensors_in(got), tensors_in(wanted), strict=True):
            tolerance = 1e-2 if y.itemsize == 2 else 1e-4
            if not torch.allclose(y, x.to(y.dtype), tolerance, tolerance):
                error = (x.double() - y.double()).abs().max()
                return f"the largest error is {error:.3g}, and KernelBench allows {tolerance:g}"
        return None


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(read_source(path), str(path))
    except SyntaxError as error:
        raise OpkilnError(f"{path}:{error.lineno}: {error.msg}") from None
