"""What an operator's `takeover.py` declares: the PyTorch code that it can replace, and when to.

`accelerate` and the compile backend both read these. A rule is a pure function of a `Situation`,
the tensors' `TensorInfo` and the options, so a checkpointed call is decided the same way twice.
The CPU's thresholds come from a two-core AVX2 machine, and the GPU's from an H100 and an H200.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from opkiln.core.tensors import TensorInfo

TOO_SMALL, NO_FASTER = "too small to gain", "PyTorch is as fast"
UNMEASURED, SCATTERED = "this device has not been measured", "the input is not contiguous"
# Below this many elements, a GPU is done before the host has made its next call.
GPU_BOUND = 2**22
# One kernel in place of this many spares a GPU's host more than a takeover costs, at any size.
MANY_STEPS = 4
LEAST_FOR_MANY_STEPS = 2**12  # on the CPU, where PyTorch's small calls are cheap


class Situation(NamedTuple):
    """Everything about a call, besides its arguments, that a rule may ask."""

    on_cpu: bool
    # Whether our products were measured to win here: on an H100's kind, or with AVX2 and no more.
    multiplies_well: bool
    needs_grad: tuple[bool, ...]  # for each tensor
    autocast: torch.dtype | None = None
    allows_tf32: bool = False
    allows_fused_attention: bool = True
    is_deterministic: bool = False
    is_compiled: bool = False  # The peer is Inductor, and not eager PyTorch.
    steps: int = 1  # the number of PyTorch's kernels that ours would replace

    @property
    def trains(self) -> bool:
        return any(self.needs_grad)

    def lowered(self, x: Any) -> Any:
        """Describe a tensor as a product sees it, after autocast."""
        if x is None or self.autocast is None or not x.dtype.is_floating_point:
            return x
        return x if x.dtype == torch.float64 else TensorInfo(x.shape, x.strides, self.autocast)

    def by_size(self, x: TensorInfo, least_on_cpu: int) -> str | None:
        """This is the rule of a memory-bound kernel."""
        if self.steps >= MANY_STEPS:
            return TOO_SMALL if self.on_cpu and x.numel < LEAST_FOR_MANY_STEPS else None
        if x.numel < (least_on_cpu if self.on_cpu else GPU_BOUND):
            return TOO_SMALL
        return None if x.has_layout("contiguous") else SCATTERED


class Request(NamedTuple):
    """A call of PyTorch's, with its arguments in the order that a `Takeover` has them."""

    tensors: tuple[Any, ...]
    options: tuple[Any, ...] = ()


class Formula(NamedTuple):
    """An operator as models spell it out. Code that computes the same values is that operator."""

    compute: Callable[..., torch.Tensor]  # (*tensors, *options), in plain PyTorch
    tensors: int = 1
    vectors: int = 0  # So many of the last tensors have only the last dimension, as a weight has.
    # Gives the options to try, from the numbers that the code holds.
    options: Callable[[list[float]], Iterable[tuple[Any, ...]]] = lambda numbers: [()]


@dataclass(frozen=True, eq=False)
class Takeover:
    name: str  # the operator, as `acceleration_report` calls it
    run: Callable[..., Any]  # (*tensors, *options)
    # (situation, *tensors, *options) -> why PyTorch should keep the call, or None. It may also
    # refuse by letting the operator's `infer` raise.
    why_not: Callable[..., str | None]
    # The row of the table in the docs: what is replaced, and when on the CPU and on a GPU.
    row: tuple[str, str, str] | None = None
    # PyTorch's functions, each with a translation that has the same parameters. A translation only
    # rearranges them, since it is also given the nodes of a graph.
    calls: Mapping[Any, Callable[..., Request]] = field(default_factory=dict)
    formula: Formula | None = None
    saves: tuple[int, ...] = ()  # the tensors that ours saves, and a spelled-out formula may not
    casts_input: bool = False  # whether autocast lowers its first tensor, which others may share
    # Under Inductor, which fuses memory-bound code itself, the other takeovers would only hinder.
    helps_inductor: bool = False


def function_and_method(name: str, translation: Callable[..., Request]) -> dict[Any, Any]:
    return {getattr(of, name): translation for of in (torch, torch.Tensor)}


def along(input: Any, dim: Any, dtype: Any = None) -> Request:
    """This is the translation of `softmax` and `cumsum`."""
    return Request((input,), (dim, dtype))


def why_not_along(x: TensorInfo, dim: Any, dtype: torch.dtype | None) -> str | None:
    if type(dim) is not int or not -x.rank <= dim < x.rank:
        return "it names none of the input's dimensions"
    return None if dtype in (None, x.dtype) else "it casts to another dtype"


def power(size: int) -> str:
    """Write a threshold as the docs do."""
    return f"2^{size.bit_length() - 1}"
