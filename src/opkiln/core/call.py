"""What a variant is asked to plan: a kind of call, on a kind of device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from opkiln.core.contract import Operator
from opkiln.core.dtypes import widened
from opkiln.core.errors import unknown_name
from opkiln.core.plan import NULL, Argument, Buffer, Scalar
from opkiln.core.tensors import TensorInfo


@dataclass(frozen=True)
class Target:
    """What a variant may know of the device it plans for."""

    backend: str
    arch: int = 0  # CUDA compute capability, such as 90
    processors: int = 1  # the SMs of a GPU, or the cores of an MLU
    # What a GPU reports of itself, or 0 if there is none to ask. See backends/cuda/limits.py.
    shared_bytes: int = field(default=0, kw_only=True)
    largest_cluster: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class Call:
    """A kind of call, checked and ready to plan.

    Planners ask for arguments by the names in the operator's schema, and for results by its
    `output_names`. A tensor's slot is its place among the inputs and then the outputs.
    """

    target: Target
    inputs: tuple[TensorInfo, ...]  # an optional tensor that is absent is None, and keeps its slot
    outputs: tuple[TensorInfo, ...]
    scalars: tuple[Any, ...] = ()  # a zero of each run-time scalar's type
    options: tuple[Any, ...] = ()
    in_place: bool = False  # an output is one of the inputs
    # Values for the variant's `space`, from the tuner. Whatever is absent comes from a rule.
    tuned: Mapping[str, int] = field(default_factory=dict, hash=False)
    op: Operator = field(default=None, repr=False)  # type: ignore[assignment]

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        """The inputs and outputs, by slot."""
        return self.inputs + self.outputs

    def slot(self, name: str) -> int:
        """Return the slot of an input or an output; for a list, that of its first tensor."""
        if name in self.op.output_names:
            return len(self.inputs) + self.op.output_names.index(name)
        return self._position("tensor", name, self.op.signature.tensor_names)

    def has(self, name: str) -> bool:
        """Tell whether the operator has such a tensor, and this call gives it."""
        is_known = name in self.op.signature.tensor_names or name in self.op.output_names
        return is_known and self.tensor(name) is not None

    def tensor(self, name: str) -> TensorInfo:
        return self.tensors[self.slot(name)]

    def pointer(self, name: str) -> Argument:
        """Return a tensor's address as a kernel argument: null if the call does not have it."""
        return Buffer(self.slot(name)) if self.has(name) else NULL

    def scalar(self, name: str, dtype: torch.dtype) -> Scalar:
        """Return a real `Scalar` as a kernel argument, in the arithmetic type of `dtype`."""
        position = self._position("Scalar", name, self.op.signature.scalar_names)
        return Scalar(position, "d" if widened(dtype) == torch.float64 else "f")

    def option(self, name: str) -> Any:
        return self.options[self._position("option", name, self.op.signature.option_names)]

    def output(self, index: int = 0) -> Buffer:
        return Buffer(len(self.inputs) + index)

    def scratch(self, index: int = 0) -> Buffer:
        return Buffer(len(self.tensors) + index)

    def _position(self, kind: str, name: str, names: tuple[str, ...]) -> int:
        if name not in names:
            raise unknown_name(kind, name, names, self.op.name)
        return names.index(name)
