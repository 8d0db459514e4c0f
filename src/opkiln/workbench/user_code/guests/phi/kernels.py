"""Take kernels out of PHI's registry, and call them on PyTorch's tensors through bridge.cc."""

import ctypes
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_char_p, c_double, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import NoKernelError
from opkiln.core.host_compiler import load_library
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch.direct import allocate
from opkiln.sim.report import KernelFault
from opkiln.sim.staging import Program
from opkiln.workbench.user_code.guests.phi import build

_MOST_DIMENSIONS = 9
_MOST_BYTES = 16 << 30
# PHI's AttributeType, as a schema would spell each.
_ATTRIBUTE_KINDS = (
    *("other", "bool", "int", "int", "float", "float", "str"),
    *("bool[]", "int[]", "int[]", "float[]", "float[]", "other"),
    *("Scalar", "other", "int[]", "ScalarType", "str", "other"),
)
_Allocate = ctypes.CFUNCTYPE(c_void_p, ctypes.c_size_t)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("parameter", c_int64),
        ("data", c_void_p),
        ("dtype", c_char_p),
        ("rank", c_int64),
        ("sizes", c_int64 * _MOST_DIMENSIONS),
    )


class _Attribute(ctypes.Structure):
    _fields_ = (
        ("text", c_char_p),
        ("count", c_int64),
        ("integers", POINTER(c_int64)),
        ("reals", POINTER(c_double)),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("inputs", POINTER(_Tensor)),
        ("outputs", POINTER(_Tensor)),
        ("num_inputs", c_int64),
        ("num_outputs", c_int64),
        ("attributes", POINTER(_Attribute)),
        ("allocate", _Allocate),
    )


@functools.cache
def _bridge() -> ctypes.CDLL:
    text = build.preprocess(Program(Path(__file__).with_name("bridge.cc")), ())
    image = build.build_library([text])
    importlib.import_module("paddle")  # It loads the libraries, and sets up their devices.
    bridge = load_library(image)
    bridge.opkiln_describe.restype = bridge.opkiln_run.restype = c_char_p
    return bridge


class Kernel:
    """What is registered under one name for one device. Making it empties the registry of them."""

    def __init__(self, name: str, on_gpu: bool = False) -> None:
        self.name, self._number = name, _bridge().opkiln_take(name.encode(), on_gpu)
        lines = _bridge().opkiln_describe(self._number).decode().split("\n")
        dtypes, inputs, attributes, outputs = map(str.split, lines)
        self.dtypes = tuple(getattr(torch, each) for each in dtypes if hasattr(torch, each))
        # The types of its three groups of parameters, as a schema would spell them.
        self.kinds = inputs, [_ATTRIBUTE_KINDS[int(each)] for each in attributes], outputs

    def __call__(
        self,
        dtype: torch.dtype,
        inputs: Sequence[Sequence[Tensor]],
        attributes: Sequence[Any],
        outputs: Sequence[Sequence[TensorInfo]],
        on_allocation: Callable[[Tensor], None] = lambda block: None,
    ) -> list[Tensor]:
        """Run it. `inputs` and `outputs` have a list for each parameter, which may be empty."""
        if dtype not in self.dtypes:
            raise NoKernelError(f"{self.name} is not registered for {dtype_name(dtype)}")
        given = [_described(at, x, x.data_ptr()) for at, group in enumerate(inputs) for x in group]
        wanted = [(at, info) for at, group in enumerate(outputs) for info in group]
        made = _array(_Tensor, [_described(at, info, None) for at, info in wanted])
        blocks: list[Tensor] = []

        def take_memory(nbytes: int) -> int | None:
            if nbytes > _MOST_BYTES:
                return None
            blocks.append(allocate(dense((max(nbytes, 1),), torch.uint8), torch.device("cpu")))
            on_allocation(blocks[-1])
            return blocks[-1].data_ptr()

        settings = _array(_Attribute, list(map(_attribute, attributes)))
        arguments = _Arguments(
            _array(_Tensor, given), made, len(given), len(made), settings, _Allocate(take_memory)
        )
        name = dtype_name(dtype).encode()
        if thrown := _bridge().opkiln_run(self._number, name, ctypes.byref(arguments)):
            raise KernelFault(" ".join(thrown.decode(errors="replace").split()))
        pairs = zip(made, wanted, strict=True)
        return [_result(output, info, dtype, blocks) for output, (_, info) in pairs]


def _array(kind: Any, values: Sequence[Any]) -> Any:
    return (kind * len(values))(*values)


def _described(parameter: int, x: Tensor | TensorInfo, address: int | None) -> _Tensor:
    if len(x.shape) > _MOST_DIMENSIONS or (address is not None and 0 in x.shape):
        raise NoKernelError(
            "a PHI kernel gets only tensors that are not empty, of up to 9 dimensions"
        )
    return _Tensor(parameter, address, dtype_name(x.dtype).encode(), len(x.shape), tuple(x.shape))


def _attribute(value: Any) -> _Attribute:
    if isinstance(value, (str, torch.dtype)):
        return _Attribute((value if isinstance(value, str) else dtype_name(value)).encode())
    numbers = value if isinstance(value, (tuple, list)) else [value]
    if not all(isinstance(number, (int, float)) for number in numbers):
        raise NoKernelError(f"a PHI kernel cannot be given the attribute {value}")
    are_whole = all(isinstance(number, int) for number in numbers)
    integers = _array(c_int64, numbers) if are_whole else None
    return _Attribute(b"", len(numbers), integers, _array(c_double, numbers))


def _result(made: _Tensor, wanted: TensorInfo, key: torch.dtype, blocks: list[Tensor]) -> Tensor:
    """Check an output against the contract, and return it as a tensor."""
    shape, name = tuple(made.sizes[: made.rank]), made.dtype.decode()
    # PHI sums integers in their own dtype, where the contract may say int64.
    widens = wanted.dtype == torch.int64 and not (key.is_floating_point or key.is_complex)
    accepted = {dtype_name(dtype): dtype for dtype in (wanted.dtype, key)[: 1 + widens]}
    if shape != wanted.shape or name not in accepted:
        raise KernelFault(
            f"the kernel gave an output of {name} {shape}, where the contract has "
            f"{dtype_name(wanted.dtype)} {wanted.shape}"
        )
    if not (nbytes := math.prod(shape) * accepted[name].itemsize):
        return torch.empty(shape, dtype=wanted.dtype)
    if not made.data:
        raise KernelFault("the kernel left an output with no memory; call dev_ctx.Alloc<T>(out)")
    block = next((each for each in blocks if each.data_ptr() == made.data), None)
    if block is None:  # The kernel shared an input's memory, or a part of some other.
        elsewhere = (ctypes.c_char * nbytes).from_address(made.data)
        block = torch.frombuffer(elsewhere, dtype=torch.uint8).clone()
    return block[:nbytes].view(accepted[name]).view(shape).to(wanted.dtype)
