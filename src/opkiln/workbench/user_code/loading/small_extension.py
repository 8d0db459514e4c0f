"""Call an extension that was built against sim/cuda/include/opkiln_sim/small_torch.h."""

import contextlib
import ctypes
import numbers
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import MAX_RANK
from opkiln.sim.cuda.build import DEVICE
from opkiln.sim.report import KernelFault
from opkiln.sim.staging import Program
from opkiln.workbench.user_code.loading.functions import allocation_of, simulating
from opkiln.workbench.user_code.loading.library import load_checked

_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16)
_DTYPES += (torch.float32, torch.float64, torch.bool, torch.bfloat16)  # type: ignore[assignment]
_KINDS = {"t": Tensor, "b": numbers.Integral, "i": numbers.Integral, "f": numbers.Real}
KIND_NAMES = {"t": "Tensor", "b": "bool", "i": "int", "f": "float"}


class WrongArguments(OpkilnError, TypeError):
    """The arguments do not fit the function's parameters."""


class _Value(ctypes.Structure):
    """A tensor or a number, as it crosses between Python and the small header.

    For a tensor, `integer` is the size of an element, and `number` is whether it is contiguous.
    """

    _fields_ = (
        ("kind", ctypes.c_int64),
        ("integer", ctypes.c_int64),
        ("number", ctypes.c_double),
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("handle", "dtype", "is_cuda", "rank")),
        *((name, ctypes.c_int64 * MAX_RANK) for name in ("sizes", "strides")),
    )


_Ask = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(_Value))


class SmallExtension:
    def __init__(self, program: Program, image: bytes) -> None:
        self._image = image
        self.library = library = load_checked(program, image, DEVICE.load)
        library.oksim_open.restype = library.oksim_call.restype = ctypes.c_char_p
        self._ask, self._tensors = _Ask(self._answer), list[Tensor]()
        self._lock, self._lends = threading.Lock(), False
        rows = [row.split(" ") for row in library.oksim_open(self._ask).decode().splitlines()]
        # Overloads share a name. Each has a position, and its parameters' kinds and names.
        self._overloads: dict[str, list[tuple[int, str, list[str]]]] = {}
        for position, (name, kinds, *names) in enumerate(rows):
            self._overloads.setdefault(name, []).append((position, kinds, names))
        self.kinds = {name: overloads[0][1] for name, overloads in self._overloads.items()}

    def call(
        self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], lends: bool
    ) -> Any:
        """With `lends`, CPU tensors stand for CUDA ones. Without, the process simulates a GPU."""
        position, pairs = self._matched(name, arguments, keywords)
        tensors = {f"argument {i}": x for i, (kind, x) in enumerate(pairs) if kind == "t"}
        results, count = ctypes.POINTER(_Value)(), ctypes.c_int()
        with self._lock, contextlib.ExitStack() as stack:
            if lends:
                stack.enter_context(simulating(DEVICE, self._image, tensors))
                stack.enter_context(torch.no_grad())
            stack.callback(self._tensors.clear)
            self._lends = lends
            values = (_Value * len(pairs))(*(self._encoded(*pair) for pair in pairs))
            outputs = ctypes.byref(results), ctypes.byref(count)
            if thrown := self.library.oksim_call(position, values, *outputs):
                raise KernelFault(f"{name}: {thrown.decode(errors='replace')}")
            return self._decoded(results[: count.value])

    def _matched(
        self, name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[int, list[tuple[str, Any]]]:
        for position, kinds, names in self._overloads[name]:
            if keywords and set(names[len(arguments) :]) != set(keywords):
                continue
            values = [*arguments, *(keywords[each] for each in names if each in keywords)]
            pairs = list(zip(kinds, values, strict=False))
            if len(values) == len(kinds) and all(_is_of_kind(*pair) for pair in pairs):
                return position, pairs
        forms = (", ".join(KIND_NAMES[k] for k in kinds) for _, kinds, _ in self._overloads[name])
        given = [type(x).__name__ for x in arguments]
        given += [f"{key}={type(x).__name__}" for key, x in keywords.items()]
        raise WrongArguments(f"{name} takes ({') or ('.join(forms)}), got ({', '.join(given)})")

    def _encoded(self, kind: str, x: Any) -> _Value:
        if kind != "t":
            return _Value(ord(kind), 0 if kind == "f" else int(x), float(x))
        if x.dtype not in _DTYPES or x.dim() > MAX_RANK:
            raise OpkilnError(
                f"a simulated extension takes no {dtype_name(x.dtype)} of {x.dim()} dimensions"
            )
        facts = len(self._tensors), _DTYPES.index(x.dtype), x.is_cuda or self._lends, x.dim()
        self._tensors.append(x)
        layout = tuple(x.shape), x.stride()
        return _Value(ord(kind), x.itemsize, x.is_contiguous(), x.data_ptr(), *facts, *layout)

    def _decoded(self, values: list[_Value]) -> Any:
        kind = chr(values[0].kind) if values else "n"
        if kind in "lp":
            return (list if kind == "l" else tuple)(self._decoded([each]) for each in values[1:])
        if kind == "t":
            return self._tensors[values[0].handle]
        value = values[0] if values else _Value()
        return {"n": None, "f": value.number, "b": bool(value.integer), "i": value.integer}[kind]

    def _answer(self, method: bytes, pointer: Any) -> int:
        """Run a tensor method for the C++ code, such as `empty` or `view`. Return 1 if it fails."""
        request, name = pointer[0], method.decode()
        sizes, dtype = request.sizes[: request.rank], _DTYPES[request.dtype]
        device = "cuda" if request.is_cuda and not self._lends else "cpu"
        try:
            if name == "empty":
                result = torch.empty(sizes, dtype=dtype, device=device)
            elif name == "empty_like":
                result = torch.empty_like(self._tensors[request.handle], dtype=dtype, device=device)
            else:
                options = {
                    "view": [sizes],
                    "reshape": [sizes],
                    "to": [device, dtype],
                    "fill_": [request.number],
                }
                result = getattr(self._tensors[request.handle], name)(*options.get(name, []))
        except (RuntimeError, IndexError):
            return 1
        address = result.untyped_storage().data_ptr()
        is_new = all(address != x.untyped_storage().data_ptr() for x in self._tensors)
        if self._lends and (is_new or name == "fill_"):
            DEVICE.lend(allocation_of(f"result of {name}", result, not name.startswith("empty")))
        pointer[0] = self._encoded("t", result)
        return 0


def _is_of_kind(kind: str, x: Any) -> bool:
    """As under pybind11, a tensor of one element may stand for a float."""
    return isinstance(x, _KINDS[kind]) or (kind == "f" and isinstance(x, Tensor) and x.numel() == 1)
