"""Write a Triton launch down as a step of a plan, without importing Triton.

Triton's own launcher inspects every argument on every call to pick a specialisation. A plan knows
its arguments already, so that is done once, here. What is left is an ordinary `Launch`.
"""

import json
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opkiln.backends.indexing import Index, Space, common_power_of_two
from opkiln.core.builder import PlanBuilder
from opkiln.core.dtypes import triton_type
from opkiln.core.plan import (
    Argument,
    Buffer,
    Constant,
    Launch,
    Scalar,
    Source,
    constant,
)
from opkiln.core.registry import Variant
from opkiln.core.symbolic import Symbol
from opkiln.core.tensors import ALIGNMENT, Shape, TensorInfo, dense

_SCALAR_TYPES = {"f": "fp32", "d": "fp64", "i": "i32", "q": "i64"}
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64, 16: torch.uint64}


@dataclass(frozen=True)
class Function:
    """A `triton.jit` function: a kernel, or an argument of one. `A.f` names one in a class."""

    file: Path
    name: str


def functions_beside(module_file: str) -> Callable[[str], Function]:
    """Return a function that names what is in the `triton_kernels.py` beside a module."""
    return lambda name: Function(Path(module_file).with_name("triton_kernels.py"), name)


@dataclass(frozen=True)
class Pointer:
    slot: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Fixed:
    """A `tl.constexpr` that has no upper-case name of its own."""

    value: int


@dataclass(frozen=True)
class Plain:
    """An integer of which the compiler is told nothing, so that no value of it compiles again."""

    value: int


@dataclass(frozen=True)
class Specialization(Source):
    """`files` hold the kernel `entry` and its function arguments. `request` is JSON."""

    request: str


def _is_integer(value: Any) -> bool:
    return isinstance(value, (int, Symbol))


def bits_of(dtype: torch.dtype) -> torch.dtype:
    """Return the integer dtype that moves an element bit for bit; complex128 takes two."""
    return _BITS[dtype.itemsize]


def walk(space: Space, tensor: int = 0) -> dict[str, Shape]:
    """Give `locate` one tensor's sizes and strides, merged into as few dimensions as can be."""
    sizes: list[int] = []
    strides: list[int] = []
    for size, all_strides in space.axes:
        if sizes and all_strides[tensor] == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            strides.append(all_strides[tensor])
    # The slowest size is never divided by, so it is left out.
    return {"sizes": tuple(sizes[:-1]), "strides": tuple(strides) or (0,)}


class TritonSteps(PlanBuilder):
    """Builds the plan of a Triton variant."""

    def pointer(self, slot: int) -> Pointer:
        """Point to a slot's elements, or to the real and imaginary parts of complex ones."""
        dtype = self.slots[slot].dtype
        return Pointer(slot, dtype.to_real() if dtype.is_complex else dtype)

    def tensor(self, slot: int | Pointer, space: Space, at: int = 0, **more: Any) -> dict[str, Any]:
        """Describe a tensor to a kernel: its `data`, how to `locate` it in `space`, and `more`."""
        data = slot if isinstance(slot, Pointer) else self.pointer(slot)
        return {"data": data, **walk(space, at), **more}

    def scratch(self, count: int, dtype: torch.dtype) -> Pointer:
        return self.pointer(self.reserve(count, dtype).slot)

    def launch(
        self,
        kernel: Function,
        grid: int | tuple[int, int],
        warps: int = 4,
        stages: int = 3,
        **arguments: Any,
    ) -> None:
        """`arguments` are the kernel's, in its order, but for its last: `INDEX`, an integer type.

        An upper-case name is a `tl.constexpr`, a tuple is a tuple, and a dict is a named tuple.
        """
        present = [info for info in self.slots if info is not None]
        # Complex tensors are walked as twice as many parts.
        index = Index.covering(
            dense((max(info.numel, info.span) * (1 + info.dtype.is_complex),), info.dtype)
            for info in present
        )
        encoder = _Encoder(self.slots, index, [], [kernel.file])
        parameters = encoder.encode({**arguments, "INDEX": getattr(torch, f"int{index.bits}")})
        request = {
            "kernel": [str(kernel.file), kernel.name],
            "parameters": parameters,
            "options": {"num_warps": warps, "num_stages": stages},
        }
        files = tuple(dict.fromkeys(encoder.files))
        x, y = grid if isinstance(grid, tuple) else (grid, 1)
        source = Specialization(files, kernel.name, json.dumps(request, default=operator.index))
        self.add(Launch(source, tuple(encoder.arguments), (x, y, 1), (32 * warps, 1, 1)))


def variant(name: str, plan: Callable[[TritonSteps], None], **rest: Any) -> Variant:
    return Variant(name, TritonSteps.planner(plan), **rest)


@dataclass(frozen=True)
class _Encoder:
    """Splits values into what the compiler is told, and the `arguments` that a launch passes."""

    slots: list[TensorInfo]
    index: Index
    arguments: list[Argument]
    files: list[Path]

    def encode(self, value: Any, fixed: bool = False) -> dict[str, Any]:
        match value:
            case Mapping():
                items = [self.encode(item, name.isupper()) for name, item in value.items()]
                return {"items": items, "names": list(value)}
            case tuple():
                return {"items": [self.encode(item, fixed) for item in value]}
            case Function(file, name):
                self.files.append(file)
                return {"function": [str(file), name]}
            case torch.dtype():
                return {"dtype": triton_type(value)}
            case Fixed(number):
                return {"value": number}
            case Pointer(slot, dtype):
                self.arguments.append(Buffer(slot))
                multiple = common_power_of_two(ALIGNMENT, self.slots[slot].misalignment)
                return {"type": f"*{triton_type(dtype)}", "multiple": multiple}
            case Scalar() | Constant():
                self.arguments.append(value)
                return {"type": _SCALAR_TYPES[value.code]}
            case float() if not fixed:
                self.arguments.append(constant("f", value))
                return {"type": "fp32"}
            case Plain(number):
                return self._integer(number)
            case _ if _is_integer(value) and not fixed and abs(value) > 1:
                # A vector load needs to know that strides and bounds are multiples of its width.
                multiple = common_power_of_two(ALIGNMENT, value)
                return self._integer(value) | {"multiple": int(multiple) if multiple > 2 else 1}
        return {"value": value}

    def _integer(self, value: int) -> dict[str, Any]:
        """Where offsets need 64 bits every integer has them, so no product can overflow."""
        wide = self.index.bits == 64 or not -(2**31) <= value < 2**31
        self.arguments.append(constant("q" if wide else "i", value))
        return {"type": "i64" if wide else "i32"}
