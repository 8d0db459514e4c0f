"""A problem is a `solve` interface to one of the operators' contracts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from opkiln.core.late_import import Deferred

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from opkiln.core import contract, registry, samples
    from opkiln.core.samples import Samples
    from opkiln.core.signature import Arguments
    from opkiln.core.tensors import Shape
    from opkiln.workbench.user_code.loading import signatures
    from opkiln.workbench.verify import accuracy, oracle
else:  # Listing the problems must not wait for PyTorch, which all of these import.
    torch = Deferred("torch")
    contract = Deferred("opkiln.core.contract")
    registry = Deferred("opkiln.core.registry")
    samples = Deferred("opkiln.core.samples")
    signatures = Deferred("opkiln.workbench.user_code.loading.signatures")
    accuracy = Deferred("opkiln.workbench.verify.accuracy")
    oracle = Deferred("opkiln.workbench.verify.oracle")

SUFFIXES = {"cuda": ".cu", "triton": ".py", "pytorch": ".py", "bang": ".mlu"}
DATA = ("normal", "large", "small", "negative")


class Draw(NamedTuple):
    """Makes a case's tensors: calling it gives a random input, and `out` gives an output."""

    samples: Samples
    data: str  # one of DATA, or "whole"

    def __call__(self, *shape: int) -> Tensor:
        large = 10 if self.samples.dtype == torch.float16 else 100  # e^100 overflows float32
        x = self.samples.random(*shape, scale={"large": large, "small": 0.01}.get(self.data, 1))
        if self.data == "whole":
            return torch.where(x < 0, -1.0, 1.0) * (1 + (x.abs() > 1))
        return -1.2 * large - 3 * x.abs() if self.data == "negative" else x

    def out(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.samples.dtype, device=self.samples.device)


class ProblemCase(NamedTuple):
    size: Shape
    data: str = "normal"
    seed: int = 0


@dataclass(frozen=True, eq=False)
class Problem:
    name: str
    declaration: str  # This is solve's parameter list, in CUDA.
    statement: str
    make: Callable[..., Arguments]  # (Draw, *size) -> solve's arguments
    operator: str
    view: Callable[..., Arguments]  # solve's arguments -> the operator's
    sizes: Sequence[Shape]
    timed: Sequence[Shape]  # the usual size, and one that fills a device if that does not
    probe: Shape  # what `explain` simulates
    dtype_name: str = "float32"
    in_place: bool = False  # the result's buffer is also read
    sums: bool = False  # a solution may add to its output
    whole_numbers: bool = False  # It has cases on which every right solution is exact.
    # This turns the operator's result into the problem's, given solve's arguments.
    finish: Callable[..., Tensor] = lambda y, *_: y
    # Each known mistake has a description, and a function that gives the result which it causes.
    # In that result, NaN stands for any value.
    mistakes: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)
    is_easy: bool = True
    languages: tuple[str, ...] = ("cuda", "triton", "pytorch", "bang")

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)

    @property
    def python_parameters(self) -> dict[str, str]:
        """Return the name and the annotation of each parameter of a `solve` in Python."""
        if self.languages == ("pytorch",):
            return {"input": "torch.Tensor", "model": "torch.nn.Linear", "output": "torch.Tensor"}
        pairs = (each.rsplit(" ", 1) for each in self.declaration.split(", "))
        return {name: "torch.Tensor" if "*" in kind else kind for kind, name in pairs}

    @cached_property
    def parameters(self) -> tuple[signatures.Parameter, ...]:
        return signatures.parameters_of(self.declaration)

    @cached_property
    def written(self) -> int:
        """Return the position of the output, which is the last pointer that is not const."""
        return max(at for at, each in enumerate(self.parameters) if each.pointer and not each.const)

    @property
    def op(self) -> contract.Operator:
        return registry.operators(self.operator)[0]

    def cases(self) -> list[ProblemCase]:
        """Return the cases, smallest first.

        The middle size comes several times with new data at the same addresses, which catches a
        solution that caches its result.
        """
        kinds = DATA if self.dtype.is_floating_point else DATA[:1] * 2
        # The bound of a long sum could hide a dropped term, so it gets whole numbers, to be exact.
        cases = [
            ProblemCase(
                size,
                "whole" if self.whole_numbers and size[0] > accuracy.LONGEST_LINEAR else DATA[0],
            )
            for size in self.sizes
        ]
        middle = len(cases) // 2
        cases[middle : middle + 1] = [ProblemCase(self.sizes[middle], data) for data in kinds]
        return [case._replace(seed=seed) for seed, case in enumerate(cases)]

    def arguments(self, case: ProblemCase, device: torch.device | str = "cpu") -> Arguments:
        source = samples.Samples.seeded(self.dtype, device, case.seed)
        return self.make(Draw(source, case.data), *case.size)

    def label(self, case: ProblemCase, arguments: Arguments) -> str:
        pairs = zip(self.parameters, arguments, strict=True)
        words = [
            f"{p.name}={value:g}" if isinstance(value, float) else f"{p.name}={value}"
            for p, value in pairs
            if not p.pointer
        ]
        data = {"normal": [], "whole": ["whole numbers"]}.get(case.data, [f"{case.data} values"])
        return ", ".join((words or ["x".join(map(str, case.size))]) + data)

    def expected(self, case: ProblemCase, arguments: Arguments) -> accuracy.Expected:
        result = arguments[self.written]
        expected = oracle.expected_outputs(self.op, self.view(*arguments), case.data == "whole")[0]

        def finished(value: Any, given: Sequence[Any]) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            return self.finish(value, *given).reshape(result.shape)

        if case.data == "whole":
            # A negative `stored` makes the bound 0. Comparing bits would wrongly refuse -0.0.
            exact = contract.Terms(stored=-expected.value.double().abs())
            expected = accuracy.Expected(expected.value.double(), expected.dtype, exact)
        wide = [
            x.double() if isinstance(x, torch.Tensor) and expected.terms else x for x in arguments
        ]
        value, terms = finished(expected.value, wide), expected.terms
        if terms:  # `finish` is linear, so it maps magnitudes to magnitudes.
            sizes = [x if x is None else abs(x) for x in wide]
            terms = terms._replace(
                size=finished(terms.size, sizes), stored=finished(terms.stored, sizes)
            )
        return replace(expected, value=value, dtype=result.dtype, terms=terms)
