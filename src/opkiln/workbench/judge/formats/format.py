"""What the judge needs of a problem's format. Both child processes get the same record."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opkiln.core.torch_private import tree_map_only
from opkiln.workbench.support.tensors import tensors_in

Sizes = Mapping[str, Any]
Function = Callable[..., Any]


class Trial(NamedTuple):
    """One call. Each process draws the weights and the inputs for itself, from the seeds."""

    sizes: Sizes
    seed: int
    weights_seed: int
    is_signed: bool = False
    is_timed: bool = False
    without_dropout: bool = False


@dataclass(frozen=True)
class Plan:
    """The sizes to try, and in words how they differ from the problem's own."""

    sizes: Sequence[Sizes]
    left_out: Sequence[str] = ()
    is_shrunk: bool = False


class Format(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def may_change_inputs(self) -> bool: ...

    def files(self) -> list[Path]:
        """Return the files that make up the problem."""

    def published(self) -> tuple[Sequence[Sizes], Sequence[Sizes]]:
        """Return the problem's own sizes: those to check, and those to time."""

    def plan(self, most_work: int) -> Plan:
        """Choose sizes whose work is within this budget, or as near to it as can be."""

    def label(self, sizes: Sizes) -> str: ...

    def inputs(self, trial: Trial) -> Sequence[Any]: ...

    def reference(self, trial: Trial) -> Function: ...

    def solution(self, path: Path, trial: Trial) -> Function:
        """Load the solution. This raises CompileError if it lacks its class or function."""

    def site_complaint(self, trial: Trial, got: Any, wanted: Any) -> str | None:
        """Judge a result as the site does. `wanted` is the reference's, in the same precision."""


def drawn_inputs(problem: Format, trial: Trial) -> Sequence[Any]:
    torch.manual_seed(trial.seed)
    inputs = tree_map_only(Tensor, Tensor.cuda, problem.inputs(trial))
    return tree_map_only(Tensor, _signed, inputs) if trial.is_signed else inputs


def is_positive_data(x: Tensor) -> bool:
    """Tell whether a tensor holds fractions and none below 0. Labels and masks are whole."""
    is_float = x.is_floating_point() and x.itemsize > 1
    return is_float and bool((x >= 0).all() and (x != x.round()).any())


def _signed(x: Tensor) -> Tensor:
    """Centre and widen positive data. A symmetric or triangular matrix stays one."""
    return torch.where(x == 0, x, 4 * x - 2 * x.max()) if is_positive_data(x) else x


class Calls(TorchFunctionMode):
    """Tells `on_call` of every PyTorch function that returns tensors."""

    def __init__(self, on_call: Callable[[Any, Sequence[Any], list[Tensor]], None]) -> None:
        self._on_call = on_call

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if results := tensors_in(result):
            self._on_call(function, args, results)
        return result


class _OverBudget(Exception):
    pass


def work_of(problem: Format, sizes: Sizes, most: float) -> float:
    """Run the reference, and count its elements and multiply-adds. Past `most`, give infinity."""
    work, trial = 0.0, Trial(sizes, 0, 0)

    def count(function: Any, arguments: Sequence[Any], results: list[Tensor]) -> None:
        nonlocal work
        name, operands = getattr(function, "__name__", ""), tensors_in(arguments)[:2]
        if not any(x.untyped_storage() is results[0].untyped_storage() for x in operands):
            work += sum(x.numel() for x in results) * (name not in ("cuda", "to"))
        if any(word in name for word in ("mm", "matmul", "linear", "conv", "einsum", "attention")):
            # This is exact for a product of two matrices, and near enough for the others.
            work += math.sqrt(math.prod(x.numel() for x in (*operands, results[0])))
        if work > most:
            raise _OverBudget

    reference = problem.reference(trial)
    try:
        with Calls(count), torch.no_grad():
            reference(*drawn_inputs(problem, trial))
    except _OverBudget:
        return math.inf
    return work


def halvings(
    sizes: Mapping[Any, int], names: Sequence[Any], least: int
) -> Iterator[dict[Any, int]]:
    """Roughly halve the largest of the named sizes, again and again. Equal sizes stay equal.

    A size that is no power of two keeps its factors of two, so a tile fits it as before.
    """
    sizes = dict(sizes)
    while (largest := max((sizes[name] for name in names), default=0)) >= 2 * least:
        twos = largest & -largest
        half = largest // 2 if twos == largest else twos * (largest // twos // 2 | 1)
        sizes = sizes | {name: half for name in names if sizes[name] == largest}
        yield sizes
