"""Build and load the native executor, shortcuts.cpp, and tell it what Python has decided.

`call` and `launch` here are the two ways in. They start as the Python functions that `serve_with`
names, and become native once a first real kernel has run. If the executor cannot be built, they
stay as they are.
"""

import contextlib
import ctypes
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln.core import torch_private
from opkiln.core.bound import BoundPlan
from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import build_library
from opkiln.core.signature import Arguments
from opkiln.core.sources import joined

# Takes (op, tensors, scalars, options, backend, variant, out).
Way = Callable[..., Any]
_FLAGS = (
    *("-std=c++17", "-O2", "-g0", "-DNDEBUG", "-DPY_SSIZE_T_CLEAN", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-fwrapv", "-fno-strict-aliasing"),
)

call: Way
launch: Way
slowly: dict[str, Way] = {}
_is_allowed = True


class Environment(NamedTuple):
    tensor_type: type
    parameter_type: type
    dlpack: Any
    is_grad_enabled: Callable[[], bool]
    get_num_threads: Callable[[], int]
    is_torch_function_mode_enabled: Callable[[], bool]
    storage_offset: Callable[[Tensor], Any]
    increment_versions: Callable[[Arguments], None]
    forward_ad_level: tuple[dict[str, Any], str]
    is_profiling: tuple[dict[str, Any], str]
    call_slowly: Way
    launch_slowly: Way


class Shortcut(NamedTuple):
    # One of torch.compile's guards. It compares each tensor's type, dtype, device, `requires_grad`
    # and dispatch keys, which hold the conjugate bit, autocast, and the thread's modes.
    matches: Callable[..., bool]
    grad_mode: bool | None  # None if it does not matter
    target: list[BoundPlan] | Way
    context: bytes  # a `Context` of shortcuts.cpp, or nothing on the CPU
    recorder: Arguments | None  # the `Recorder` of autograd.py, if a gradient is needed


class _Executor(NamedTuple):
    call: Way
    launch: Way
    learn: Callable[..., None]
    forget: Callable[[], None]


_executor: _Executor | None = None


def serve_with(**ways: Way) -> None:
    """Name the Python function behind `call` or `launch`."""
    slowly.update(ways)
    globals().update(ways)


@functools.cache
def why_unavailable() -> str | None:
    """Load the executor, building it if need be. Return None, or the reason that it failed."""
    global _executor
    try:
        _executor = _load()
    except (OpkilnError, AttributeError, ValueError) as error:
        return str(error)
    globals().update(call=_executor.call, launch=_executor.launch)
    return None


def _load() -> _Executor:
    headers = Path(sysconfig.get_path("include")), Path(torch.__file__).with_name("include")
    if not (headers[0] / "Python.h").is_file():
        raise OpkilnError(f"Python.h is not in {headers[0]}; install python3-dev or its like")
    source = joined((Path(__file__).with_name("shortcuts.cpp"),), ())
    # The headers are not part of the text, so their versions stand for them in the cache's key.
    versions = f"// {sys.hexversion:x} {sys.abiflags} {torch.__version__}\n"
    library = build_library(source + versions, [*_FLAGS, *(f"-I{each}" for each in headers)])
    environment = Environment(
        Tensor,
        torch.nn.Parameter,
        Tensor.__dlpack_c_exchange_api__,
        torch.is_grad_enabled,
        torch.get_num_threads,
        torch_private.is_torch_function_mode_enabled,
        Tensor.storage_offset,
        torch_private.increment_versions,
        torch_private.variable("forward_ad_level"),
        torch_private.variable("is_profiling"),
        slowly["call"],
        slowly["launch"],
    )
    connect = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("ok_connect", library))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(environment))
    return _Executor._make(connect(environment))


def learn(
    arguments: Arguments,
    is_routed: bool,
    target: list[BoundPlan] | Way,
    context: bytes = b"",
    recorder: Arguments | None = None,
) -> None:
    """Have later calls of this kind run one of these plans, or go straight to this function."""

    def shortcut(*tensors: Tensor) -> Shortcut:
        any_sizes = [[None] * tensor.dim() for tensor in tensors]
        guards = torch_private.TensorGuards(
            *tensors, dynamic_dims_sizes=any_sizes, dynamic_dims_strides=any_sizes
        )
        minds_grad = is_routed and any(tensor.requires_grad for tensor in tensors)
        grad_mode = torch.is_grad_enabled() if minds_grad else None
        return Shortcut(guards.check, grad_mode, target, context, recorder)

    if _is_allowed and isinstance(target, list):
        why_unavailable()
    if _is_allowed and _executor:
        _executor.learn(*arguments, is_routed, shortcut)


def forget() -> None:
    if _executor:
        _executor.forget()


@contextlib.contextmanager
def switched_off() -> Iterator[None]:
    """Let the Python executor serve for a while, so that the two can be compared."""
    global _is_allowed
    was_allowed, _is_allowed = _is_allowed, False
    forget()
    try:
        yield
    finally:
        _is_allowed = was_allowed
