"""Call C functions and kernels with tensors, checking each argument against its parameter."""

import contextlib
import numbers
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.backends.checking import current_checks
from opkiln.core import torch_private
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.core.tensors import TensorInfo
from opkiln.sim.bang.build import task_type_named
from opkiln.sim.device import Allocation, Device
from opkiln.sim.report import KernelFault
from opkiln.sim.staging import Program
from opkiln.workbench.support.toolchains import why_not_hardware
from opkiln.workbench.user_code.gpu import simulated_gpu
from opkiln.workbench.user_code.loading import library
from opkiln.workbench.user_code.loading.library import Library
from opkiln.workbench.user_code.loading.signatures import (
    FunctionDefinition,
    Parameter,
    PreprocessedSource,
    functions_of,
    instantiated,
)


class _LibraryBuilds:
    """A program's library for each kind of device, built when it is first needed."""

    def __init__(self, program: Program, functions: Sequence[FunctionDefinition]) -> None:
        self.program, self._functions = program, functions
        self._built: dict[int | None, tuple[Library, bytes]] = {}

    def on(self, device: int) -> tuple[Library, bytes]:
        """Return the library and its image for GPU number `device`, or for the simulator if -1."""
        major, minor = torch.cuda.get_device_capability(device) if device >= 0 else (0, 0)
        if (arch := 10 * major + minor or None) not in self._built:
            image = library.build(self.program, self._functions, arch)
            self._built[arch] = Library(self.program, image, simulated=arch is None), image
        return self._built[arch]


class CFunction:
    def __init__(self, builds: _LibraryBuilds, function: FunctionDefinition) -> None:
        self.function, self.program, self._builds = function, builds.program, builds
        self._name = function.name
        self._checks = [(p.pointer, p.dtype, _range_of(p), p) for p in function.parameters]
        self._entries: dict[int, tuple[Any, Any]] = {}

    def __repr__(self) -> str:
        return str(self.function)

    def __call__(self, *arguments: Any) -> Any:
        if self.function.kind == "kernel":
            how = "tasks, 'Block'" if self.program.is_bang else "grid, block"
            raise OpkilnError(f"{self._name} is a kernel; launch it as {self._name}[{how}](...)")
        return self._run([], arguments)

    def __getitem__(self, configuration: Any) -> Callable[..., None]:
        if self.function.kind != "kernel":
            raise OpkilnError(f"{self._name} is a host function; call it without [...]")
        launch = (_bang_launch if self.program.is_bang else _cuda_launch)(configuration)
        return lambda *arguments: self._run(list(launch), arguments)

    def _run(self, values: list[Any], arguments: Sequence[Any]) -> Any:
        if len(arguments) != len(self._checks):
            raise OpkilnError(
                f"{self.function} takes {len(self._checks)} arguments, got {len(arguments)}"
            )
        device, is_launch = None, bool(values)
        for value, (pointer, dtype, limits, parameter) in zip(
            arguments, self._checks, strict=False
        ):
            if not pointer:
                if not (type(value) is int and limits[0] <= value <= limits[1]):
                    value = self._number(value, parameter)
            elif value is not None:
                if (
                    type(value) is not Tensor
                    or value.dtype is not dtype
                    or not value.is_contiguous()
                ):
                    self._check_tensor(value, parameter)
                if device != value.get_device():
                    device = self._device(value, device)
                value = value.data_ptr()
            values.append(value)
        if device is None:
            device = default_device(self.program)
        if device < 0 or simulated_gpu():
            return self._simulate(values, arguments)
        if device != torch_private.cuda_device():
            with torch.cuda.device(device):
                return self._run(values[: 8 * is_launch], arguments)
        if device not in self._entries:
            built = self._builds.on(device)[0]
            self._entries[device] = built.entry(self.function), built.last_error
        entry, last_error = self._entries[device]
        if is_launch:
            values[7] = torch_private.cuda_stream(device)
        result = entry(*values)
        if complaint := last_error():
            raise KernelFault(f"{self._name}: {complaint.decode()}")
        return result

    def _refuse(self, parameter: Parameter, wanted: str, got: str) -> OpkilnError:
        return OpkilnError(f"{self._name}: `{parameter}` takes {wanted}, got {got}")

    def _number(self, value: Any, parameter: Parameter) -> float:
        assert parameter.dtype
        low, high = _range_of(parameter)
        if parameter.dtype.is_floating_point and isinstance(value, numbers.Real):
            return float(value)
        if isinstance(value, numbers.Integral) and low <= int(value) <= high:
            return int(value)
        wanted = (
            "a number" if parameter.dtype.is_floating_point else f"an integer from {low} to {high}"
        )
        raise self._refuse(
            parameter, wanted, "a tensor" if isinstance(value, Tensor) else repr(value)
        )

    def _check_tensor(self, x: Any, parameter: Parameter) -> None:
        if not isinstance(x, Tensor):
            raise self._refuse(parameter, "a tensor", type(x).__name__)
        if (dtype := parameter.dtype) and x.dtype != dtype:
            whole = not any(each.is_floating_point or each.is_complex for each in (dtype, x.dtype))
            if not whole or dtype.itemsize != x.dtype.itemsize:  # The sign may differ.
                raise self._refuse(parameter, f"a {dtype_name(dtype)} tensor", dtype_name(x.dtype))
        if x.layout != torch.strided or not x.is_contiguous():
            raise self._refuse(
                parameter, "a contiguous tensor", "one that is not; call .contiguous()"
            )

    def _device(self, x: Tensor, so_far: int | None) -> int:
        if so_far is not None:
            raise OpkilnError(
                f"{self._name}: the tensors must be on one device, and one is on {x.device}"
            )
        if self.program.is_bang and not x.is_cpu:
            raise OpkilnError(f"{self._name}: BANG C takes CPU tensors, got one on {x.device}")
        return x.get_device()

    def _simulate(self, values: list[Any], arguments: Sequence[Any]) -> Any:
        built, image = self._builds.on(-1)
        pairs = zip(self.function.parameters, arguments, strict=True)
        tensors = {
            p.name or f"argument {i}": x for i, (p, x) in enumerate(pairs) if isinstance(x, Tensor)
        }
        with simulating(library.dialect_of(self.program).simulator, image, tensors):
            return built.entry(self.function)(*values)


def allocation_of(name: str, x: Tensor, initialized: bool = True) -> Allocation:
    if not x.is_cpu and not (x.is_cuda and simulated_gpu()):
        raise OpkilnError(f"{name} is on {x.device}; the tensors must all be on the CPU or one GPU")
    return Allocation(x.data_ptr(), TensorInfo.of(x).span * x.itemsize, name, initialized)


@contextlib.contextmanager
def simulating(simulator: Device, image: bytes, tensors: dict[str, Tensor]) -> Iterator[None]:
    """Let simulated code touch these tensors, with checking. An error raises `KernelFault`."""
    checks, memory = current_checks(), [allocation_of(*each) for each in tensors.items()]
    with simulator.session(memory, True, bool(checks and checks.count)):
        try:
            yield
        finally:
            report = simulator.take_report(image, lines=bool(checks and checks.count))
            if checks:
                checks.reports.append(report)
            if report.errors:
                raise KernelFault("\n".join(map(str, report.errors)))


def default_device(program: Program) -> int:
    """Return the number of the GPU on which the program can run, or -1 for the simulator."""
    if (
        program.is_bang
        or simulated_gpu()
        or not torch.cuda.is_available()
        or why_not_hardware(program)
    ):
        return -1
    return torch.cuda.current_device()


def _range_of(parameter: Parameter) -> tuple[int, int]:
    if parameter.dtype == torch.bool:
        return 0, 1
    if parameter.dtype is None or parameter.dtype.is_floating_point:
        return -(2**53), 2**53
    return torch.iinfo(parameter.dtype).min, torch.iinfo(parameter.dtype).max


def _dim3(value: Any) -> tuple[int, ...]:
    if type(value) is int and 0 <= value < 2**32:
        return value, 1, 1
    sizes = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not 1 <= len(sizes) <= 3 or not all(
        isinstance(n, numbers.Integral) and 0 <= int(n) < 2**32 for n in sizes
    ):
        raise OpkilnError(f"a launch's sizes are one to three integers from 0 up, got {value!r}")
    return (*map(int, sizes), 1, 1)[:3]


def _cuda_launch(configuration: Any) -> tuple[int, ...]:
    if not isinstance(configuration, tuple) or len(configuration) not in (2, 3):
        raise OpkilnError(
            "a launch is kernel[grid, block](...) or kernel[grid, block, shared bytes](...)"
        )
    grid, block, shared = (*configuration, 0)[:3]
    return (*_dim3(grid), *_dim3(block), _dim3(shared)[0], 0)


def _bang_launch(configuration: Any) -> tuple[int, ...]:
    has_type = isinstance(configuration, tuple) and isinstance(configuration[-1], str)
    tasks, name = (
        configuration if has_type and len(configuration) == 2 else (configuration, "Block")
    )
    if not (task_type := task_type_named(name)):
        raise OpkilnError(
            f"a launch is kernel[tasks, 'Block'] or with 'Union1' to 'Union8', got {name!r}"
        )
    clusters = task_type.partition("Union")[2]
    return (*_dim3(tasks), 4 * int(clusters) if clusters else 1, 0, 0, 0, 0)


def callable_in(program: Program) -> tuple[list[FunctionDefinition], dict[str, str]]:
    """Return the host functions and kernels that Python can call, and why it cannot call others."""
    defined = [
        f
        for f in functions_of(PreprocessedSource.of(program))
        if f.kind != "device" and f.name != "main"
    ]
    names = [function.name for function in defined]
    reasons = {
        f.name: "it is overloaded" if names.count(f.name) > 1 else library.obstacle(f)
        for f in defined
    }
    return [f for f in defined if not reasons[f.name]], {n: r for n, r in reasons.items() if r}


def functions_in(program: Program) -> tuple[dict[str, CFunction], dict[str, str]]:
    functions, refused = callable_in(program)
    builds = _LibraryBuilds(program, functions)
    builds.on(default_device(program))  # Building now lets `load` raise for a bad source.
    return {function.name: CFunction(builds, function) for function in functions}, refused


def instance_in(program: Program, spelling: str) -> CFunction:
    """Return an instance of a template, such as `fill<float, 3>`, in a library of its own."""
    name, _, arguments = (part.strip() for part in spelling.partition("<"))
    found = functions_of(PreprocessedSource.of(program))
    templates = {f.name: f for f in found if f.is_template and f.kind != "device"}
    if name not in templates:
        raise unknown_name("template", name, templates or ["(there is none)"], program.path.name)
    if not re.fullmatch(r"[\w\s,:<>*+()-]*>", arguments):
        raise OpkilnError(f"an instance is named as in {name}<float, 3>, got {spelling!r}")
    function = instantiated(templates[name], arguments[:-1])
    if reason := library.obstacle(function):
        raise OpkilnError(f"{spelling} cannot be called from Python: {reason}")
    builds = _LibraryBuilds(program, [function])
    builds.on(default_device(program))
    return CFunction(builds, function)
