"""Load an ordinary PyTorch extension.

For a GPU, PyTorch builds it. For the simulator, it is built against the stand-in headers in
sim/cuda/include/torch/.
"""

import ctypes
import fcntl
import functools
import hashlib
import numbers
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.core.cache import cache_dir, cached, write_atomically
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.tensors import MAX_RANK
from opkiln.sim import toolchain
from opkiln.sim.cuda.build import DEVICE, RUNTIME, build_program
from opkiln.sim.staging import Program, flattened, staged_text
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.user_code.loading.functions import allocation_of, default_device, simulating
from opkiln.workbench.user_code.loading.library import load_checked

_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16)
_DTYPES += (torch.float32, torch.float64, torch.bool, torch.bfloat16)  # type: ignore[assignment]
_KINDS = {"t": Tensor, "b": numbers.Integral, "i": numbers.Integral, "f": numbers.Real}
_KIND_NAMES = {"t": "Tensor", "b": "bool", "i": "int", "f": "float"}


class _Value(ctypes.Structure):
    """A tensor or a number, as it crosses between Python and the stand-in headers.

    For a tensor, `integer` is the size of an element, and `number` is whether it is contiguous.
    """

    _fields_ = (
        ("kind", ctypes.c_int64),
        ("integer", ctypes.c_int64),
        ("number", ctypes.c_double),
        ("data", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("handle", "dtype", "rank")),
        *((name, ctypes.c_int64 * MAX_RANK) for name in ("sizes", "strides")),
    )


_Ask = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(_Value))


class _Simulated:
    def __init__(self, program: Program) -> None:
        key = ["extension", staged_text(program), str(program.arch), *toolchain.identity(RUNTIME)]
        self._image = cached("load", key, lambda: build_program(program, True, entries=""))
        self._library = library = load_checked(program, self._image, DEVICE.load)
        library.oksim_open.restype = library.oksim_call.restype = ctypes.c_char_p
        self._ask, self._tensors = _Ask(self._answer), list[Tensor]()
        rows = library.oksim_open(self._ask).decode().splitlines()
        self.kinds = {name: kinds for name, _, kinds in (row.partition(" ") for row in rows)}
        self._positions = {row.partition(" ")[0]: at for at, row in enumerate(rows)}

    def call(self, name: str, arguments: Sequence[Any]) -> Any:
        kinds = self.kinds[name]
        pairs = list(zip(kinds, arguments, strict=False))
        if len(arguments) != len(kinds) or not all(isinstance(x, _KINDS[k]) for k, x in pairs):
            given = ", ".join(type(x).__name__ for x in arguments)
            raise OpkilnError(
                f"{name} takes ({', '.join(map(_KIND_NAMES.__getitem__, kinds))}), got ({given})"
            )
        tensors = {f"argument {i}": x for i, x in enumerate(arguments) if isinstance(x, Tensor)}
        results, count = ctypes.POINTER(_Value)(), ctypes.c_int()
        with simulating(DEVICE, self._image, tensors), torch.no_grad():
            try:
                values = (_Value * len(kinds))(*(self._encoded(*pair) for pair in pairs))
                outputs = ctypes.byref(results), ctypes.byref(count)
                if thrown := self._library.oksim_call(self._positions[name], values, *outputs):
                    raise OpkilnError(f"{name}: {thrown.decode(errors='replace')}")
                return self._decoded(results[: count.value])
            finally:
                self._tensors.clear()

    def _encoded(self, kind: str, x: Any) -> _Value:
        if kind != "t":
            return _Value(ord(kind), 0 if kind == "f" else int(x), float(x))
        if x.dtype not in _DTYPES or x.dim() > MAX_RANK:
            raise OpkilnError(
                f"a simulated extension takes no {dtype_name(x.dtype)} of {x.dim()} dimensions"
            )
        facts = len(self._tensors), _DTYPES.index(x.dtype), x.dim(), tuple(x.shape), x.stride()
        self._tensors.append(x)
        return _Value(ord(kind), x.itemsize, x.is_contiguous(), x.data_ptr(), *facts)

    def _decoded(self, values: list[_Value]) -> Any:
        kind = chr(values[0].kind) if values else "n"
        if kind in "lp":
            return (list if kind == "l" else tuple)(self._decoded([each]) for each in values[1:])
        if kind == "t":
            return self._tensors[values[0].handle]
        return None if kind == "n" else values[0].number if kind == "f" else values[0].integer

    def _answer(self, method: bytes, pointer: Any) -> int:
        """Run a tensor method for the C++ code, such as `empty` or `view`. Return 1 if it fails."""
        request, name = pointer[0], method.decode()
        sizes, dtype = request.sizes[: request.rank], _DTYPES[request.dtype]
        try:
            if name == "empty":
                result = torch.empty(sizes, dtype=dtype)
            elif name == "empty_like":
                result = torch.empty_like(self._tensors[request.handle], dtype=dtype)
            else:
                options = {
                    "view": [sizes],
                    "reshape": [sizes],
                    "to": [dtype],
                    "fill_": [request.number],
                }
                result = getattr(self._tensors[request.handle], name)(*options.get(name, []))
        except RuntimeError:
            return 1
        is_known = any(
            result.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
            for x in self._tensors
        )
        if not is_known or name == "fill_":
            DEVICE.lend(allocation_of(f"result of {name}", result, not name.startswith("empty")))
        pointer[0] = self._encoded("t", result)
        return 0


class _ExtensionBuilds:
    """An extension's builds for the simulator and for a GPU, each made when it is first needed."""

    def __init__(self, program: Program) -> None:
        self.program = program

    @functools.cached_property
    def simulated(self) -> _Simulated:
        return _Simulated(self.program)

    @functools.cached_property
    def real(self) -> Any:
        from torch.utils import cpp_extension

        files = (self.program.path, *self.program.companions)
        texts = [flattened(self.program, file) for file in files]
        name = (
            "opkiln_" + hashlib.sha256(repr([texts, torch.__version__]).encode()).hexdigest()[:16]
        )
        folder = cache_dir() / "extensions" / name
        sources = [folder / f"unit{at}{file.suffix.lower()}" for at, file in enumerate(files)]
        for source, text in zip(sources, texts, strict=True):
            if not source.exists():
                write_atomically(source, text.encode())
        try:
            with off_the_clock(), (folder / "held").open("w") as held:
                # A killed build leaves PyTorch's lock behind, and the next would wait for ever.
                fcntl.flock(held, fcntl.LOCK_EX)
                (folder / "lock").unlink(missing_ok=True)
                return cpp_extension.load(name, [*map(str, sources)], build_directory=str(folder))
        except (RuntimeError, OSError, ImportError) as error:
            raise CompileError(f"PyTorch cannot build {self.program.path}: {error}") from error


class ExtensionFunction:
    def __init__(self, builds: _ExtensionBuilds, name: str, kinds: str) -> None:
        self.program, self.kinds, self._builds, self._name = builds.program, kinds, builds, name

    def __call__(self, *arguments: Any) -> Any:
        for x in arguments:
            if isinstance(x, Tensor) and x.is_cuda:
                return getattr(self._builds.real, self._name)(*arguments)
        return self._builds.simulated.call(self._name, arguments)


def functions_in(program: Program) -> dict[str, ExtensionFunction]:
    builds = _ExtensionBuilds(program)
    if default_device(program) < 0:
        kinds = builds.simulated.kinds
    else:  # pybind11 starts each docstring with the signature.
        bound = {name: getattr(builds.real, name) for name in dir(builds.real) if name[0] != "_"}
        kinds = {name: _kinds_in(function.__doc__ or "") for name, function in bound.items()}
    return {name: ExtensionFunction(builds, name, each) for name, each in kinds.items()}


def _kinds_in(docstring: str) -> str:
    types = re.findall(r"\w+: ([^,)]+)", docstring.partition(") ->")[0].lower())
    return "".join(
        next((k for k, name in _KIND_NAMES.items() if name.lower() in t), "f") for t in types
    )
