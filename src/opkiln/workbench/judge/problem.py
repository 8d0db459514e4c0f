"""A problem: the interface of `solve`, its cases, its reference and the bounds of its outputs.

Every function in the record, except `make`, takes by name whichever of solve's parameters it needs.
"""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from opkiln.core.late_import import Deferred
from opkiln.workbench.judge.deferred import Arguments, Shape, Tensor, torch
from opkiln.workbench.judge.draw import DATA, Draw

if TYPE_CHECKING:
    from opkiln.core import contract, registry
    from opkiln.workbench.verify import accuracy
else:  # These import PyTorch.
    contract = Deferred("opkiln.core.contract")
    registry = Deferred("opkiln.core.registry")
    accuracy = Deferred("opkiln.workbench.verify.accuracy")

SUFFIXES = {"cuda": ".cu", "triton": ".py", "pytorch": ".py", "bang": ".mlu"}
Named = Mapping[str, Any]


class ProblemCase(NamedTuple):
    size: Shape
    data: str = "normal"
    seed: int = 0


def call(function: Callable[..., Any], named: Named) -> Any:
    """Call a function with the values that its parameters name, or with all if it has `**`."""
    parameters = inspect.signature(function).parameters
    if any(each.kind == each.VAR_KEYWORD for each in parameters.values()):
        return function(**named)
    return function(**{name: named[name] for name in parameters if name in named})


def _mapped(function: Callable[[Tensor], Tensor], named: Named) -> dict[str, Any]:
    return {name: function(x) if torch.is_tensor(x) else x for name, x in named.items()}


def _magnitudes(named: Named) -> dict[str, Any]:
    def is_real(x: Any) -> bool:
        return isinstance(x, float) or (torch.is_tensor(x) and x.is_floating_point())

    return {name: abs(x) if is_real(x) else x for name, x in named.items()}


class Binding(NamedTuple):
    """How one of our operators solves a problem."""

    name: str
    view: Callable[..., Arguments]  # It gives the operator's arguments.
    finish: Callable[..., Tensor] = lambda y: y  # It is linear in `y`, the operator's result.

    @property
    def op(self) -> contract.Operator:
        return registry.operators(self.name)[0]

    def solve(self, function: Callable[..., Any], named: Named) -> Tensor:
        return call(self.finish, {**named, "y": function(*call(self.view, named))})

    def reference(self, **named: Any) -> Tensor:
        assert self.op.reference
        return self.solve(self.op.reference, named)

    def terms(self, **named: Any) -> tuple[Any, ...] | None:
        if (terms := self.op.terms_of(call(self.view, named), 1)[0]) is None:
            return None
        others = inspect.signature(self.finish).parameters.keys() & named.keys()
        given = _magnitudes({name: named[name] for name in others})
        size, stored = (
            call(self.finish, {**given, "y": x}) if torch.is_tensor(x) else x
            for x in (terms.size, terms.stored)
        )
        return size, terms.number, stored


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    name: str
    aliases: str = ""  # LeetGPU's title and folder, with spaces between names
    declaration: str  # This is solve's parameter list, in CUDA.
    outputs: str = "output"  # the names of the written parameters, with spaces between them
    statement: str
    is_easy: bool = False
    languages: tuple[str, ...] = ("cuda", "triton", "pytorch", "bang")

    # The cases.
    make: Callable[..., Arguments]  # (Draw, *size) -> solve's arguments
    sizes: Sequence[Shape]
    timed: Sequence[Shape]  # the usual size, and one that fills a device if that does not
    probe: Shape | None = None  # what `explain` simulates; by default the last of `sizes`
    dtype_name: str = "float32"
    data: Sequence[str] = DATA
    limit: float | None = None  # No input that `make` draws by calling Draw is larger.
    whole_numbers: bool = False  # It has long cases on which every right solution is exact.
    flat: bool = False  # A Python solution gets every tensor flattened.
    in_place: bool = False  # The outputs start with the values that `make` gave them.
    sums: bool = True  # A solution may count on outputs that start as zeros, with a warning.

    # The answer. `reference` gives the outputs in order, in the precision of its arguments.
    reference: Callable[..., Any]
    # This gives the fields of `Terms` for the float outputs, as a list if there are several. It
    # gets the reference's values under the outputs' names. With no terms, an output is exact.
    terms: Callable[..., Any] | None = None
    # A reference that only multiplies and adds needs only this, the number of terms in an element.
    length: Callable[..., int] | None = None
    tolerance: float | tuple[float, float] = 1e-5  # the site's; a pair is (atol, rtol)
    # Where several answers are right, this gives the one nearest to the solution's, `got`.
    nearest: Callable[..., Tensor] | None = None
    # This judges the cases together, given each one's arguments and results by name.
    across: Callable[[Sequence[Named]], str | None] | None = None
    # This gives the changed arguments of the problem whose result is row `at` of the output.
    row: Callable[..., Named] | None = None
    # Each known mistake has a description, and a function that gives the result which it causes.
    # In that result, NaN stands for any value.
    mistakes: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)

    # The cost.
    work: Callable[..., int] = lambda: 0  # multiply-adds, where they outweigh moving the data
    reads_all: bool = True  # Every solution must read the whole of every input.
    binding: Binding | None = None

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @functools.cached_property
    def names(self) -> list[str]:
        return re.findall(r"(\w+)(?:,|$)", self.declaration)

    @functools.cached_property
    def written(self) -> list[int]:
        """Return the outputs' positions among the parameters."""
        return [self.names.index(name) for name in self.outputs.split()]

    @property
    def python_parameters(self) -> dict[str, str]:
        """Return the name and the annotation of each parameter of a `solve` in Python."""
        if self.languages == ("pytorch",):
            return {"input": "torch.Tensor", "model": "torch.nn.Linear", "output": "torch.Tensor"}
        pairs = (each.rsplit(" ", 1) for each in self.declaration.split(", "))
        return {name: "torch.Tensor" if "*" in kind else kind for kind, name in pairs}

    @property
    def site_tolerance(self) -> tuple[float, float]:
        return self.tolerance if isinstance(self.tolerance, tuple) else (self.tolerance,) * 2

    def by_name(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self.names, arguments, strict=True))

    def case_of(self, size: Shape, seed: int = 0) -> ProblemCase:
        # The bound of a long sum could hide a dropped term, so it gets whole numbers, to be exact.
        is_whole = self.whole_numbers and math.prod(size) > accuracy.LONGEST_LINEAR
        return ProblemCase(size, "whole" if is_whole else "normal", seed)

    def cases(self) -> list[ProblemCase]:
        """Return the cases, smallest first and the usual size last.

        The middle size comes several times with new data at the same addresses, which catches a
        solution that caches its result. Values that overflow `exp` come again at a large size.
        """
        kinds = self.data if self.dtype.is_floating_point else DATA[:1]
        cases, middle = list(map(self.case_of, self.sizes)), len(self.sizes) // 2
        if "large" in kinds:
            cases[-1:-1] = [ProblemCase(self.sizes[-2], data) for data in ("large", "late")]
        repeats = kinds if len(kinds) > 1 else [*kinds] * 2
        cases[middle : middle + 1] = [ProblemCase(self.sizes[middle], data) for data in repeats]
        cases.append(self.case_of(self.timed[0]))
        return [case._replace(seed=seed) for seed, case in enumerate(cases)]

    def arguments(self, case: ProblemCase, device: torch.device | str = "cpu") -> Arguments:
        generator = torch.Generator(device).manual_seed(case.seed)
        with torch.device(device):
            made = self.make(Draw(self.dtype, generator, case.data, self.limit), *case.size)
        return tuple(x.contiguous() if torch.is_tensor(x) else x for x in made)

    def label(self, case: ProblemCase, arguments: Arguments) -> str:
        words = [
            f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in self.by_name(arguments).items()
            if isinstance(value, (int, float))
        ]
        special = {"normal": [], "whole": ["whole numbers"], "late": ["large values at the end"]}
        data = special.get(case.data, [f"{case.data} values"])
        return ", ".join((words or ["x".join(map(str, case.size))]) + data)

    def answer(self, named: Named) -> list[Tensor]:
        """Return the reference's results."""
        with named[self.names[self.written[0]]].device:
            values = call(self.reference, named)
        return list(values) if isinstance(values, tuple) else [values]

    def expected(
        self, case: ProblemCase, arguments: Arguments, got: Tensor | None = None
    ) -> list[accuracy.Expected]:
        """Return each output's float64 reference and terms. `got` is the solution's first one."""
        outputs = {self.names[at]: arguments[at] for at in self.written}
        named = self.by_name(arguments)
        unread = {} if self.in_place else outputs
        wide = _mapped(accuracy.in_float64, {k: v for k, v in named.items() if k not in unread})
        wide |= unread
        with arguments[self.written[0]].device:
            is_open = self.nearest and got is not None
            values = [call(self.nearest, {**wide, "got": got})] if is_open else self.answer(wide)  # type: ignore[arg-type]
            values = [x.reshape(y.shape) for x, y in zip(values, outputs.values(), strict=True)]
            results = dict(zip(unread, values, strict=False))
            terms = iter([()] if case.data == "whole" else self._terms(wide, results))
        return [
            _expected(value, y.dtype, next(terms, None) if y.is_floating_point() else None, case)
            for value, y in zip(values, outputs.values(), strict=True)
        ]

    def _terms(self, wide: Named, values: Named) -> list[Any]:
        if self.length:
            return [(size, call(self.length, wide)) for size in self.answer(_magnitudes(wide))]
        terms = call(self.terms, {**wide, **values}) if self.terms else None
        return terms if isinstance(terms, list) else [terms]


def _expected(
    value: Tensor, dtype: torch.dtype, terms: Sequence[Any] | None, case: ProblemCase
) -> accuracy.Expected:
    if terms is None:
        return accuracy.Expected(value.to(dtype), dtype, None)
    if case.data == "whole":  # Comparing bits would wrongly refuse -0.0.
        return accuracy.Expected(value.to(dtype).double(), dtype, contract.Terms(), is_exact=True)
    shaped = (
        x.reshape(value.shape) if torch.is_tensor(x) and x.numel() == value.numel() else x
        for x in terms
    )
    return accuracy.Expected(value, dtype, contract.Terms(*shaped))  # type: ignore[arg-type]


def from_operator(*binding: Any, **fields: Any) -> Problem:
    """Make a problem whose reference and terms are by default those of `Binding(*binding)`."""
    bound = Binding(*binding)
    return Problem(**{"reference": bound.reference, "terms": bound.terms, **fields}, binding=bound)


def rows_of(*names: str) -> Callable[..., Named]:
    """Make a `Problem.row` for a result whose row needs only the same row of these inputs."""
    return lambda at, **named: {name: named[name][at : at + 1] for name in names}
