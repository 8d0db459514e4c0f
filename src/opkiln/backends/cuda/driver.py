"""The CUDA driver's API, and the contexts that PyTorch's streams belong to."""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from ctypes import byref, c_void_p
from typing import Any

from opkiln.backends.cuda.records import Entries
from opkiln.core.errors import OpkilnError

OLDEST_DRIVER = 12000  # CUDA 12.0, from R525. It brought tensor maps.


@functools.cache
def bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise OpkilnError("cuda-bindings is missing; install opkiln's `cuda` extra") from error
    return driver


def call(name: str, *arguments: Any) -> Any:
    """Call the driver, and return the function's first result."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        fail(name, int(status))
    return results[0] if results else None


def fail(action: str, status: int) -> None:
    _, text = bindings().cuGetErrorString(bindings().CUresult(status))
    raise OpkilnError(f"{action} failed: {text.decode()} (CUDA error {status})")


def check_version() -> str:
    """Return the CUDA version that the driver supports, or raise if it is too old."""
    version = call("cuDriverGetVersion")
    name = f"{version // 1000}.{version % 1000 // 10}"
    if version < OLDEST_DRIVER:
        raise OpkilnError(f"the NVIDIA driver is for CUDA {name}; opkiln needs R525 or later")
    return name


@functools.cache
def _library() -> ctypes.CDLL:
    """What each launch calls skips cuda-bindings, which costs microseconds."""
    return ctypes.PyDLL("libcuda.so.1")


def _address(name: str) -> int:
    return ctypes.cast(_library()[name], c_void_p).value or 0


@functools.cache
def entries() -> Entries:
    return Entries(
        *map(_address, ("cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuMemsetD8Async"))
    )


def context_check(context: int) -> bytes:
    """Return the `Context` of dispatch/shortcuts.cpp."""
    names = ("cuCtxGetCurrent", "cuStreamGetCtx", "cuCtxSetCurrent")
    return struct.pack("=4Q", context, *map(_address, names))


def current_context() -> int:
    _library().cuCtxGetCurrent(byref(context := c_void_p()))
    return context.value or 0


def green_context_of(stream: int) -> int:
    """Return the context of a stream that is confined to some SMs, and 0 for any other stream.

    The null stream belongs to whichever context is current.
    """
    green, context = c_void_p(), c_void_p()
    if hasattr(_library(), "cuStreamGetGreenCtx"):  # Green contexts came with CUDA 12.4.
        _library().cuStreamGetGreenCtx(c_void_p(stream), byref(green))
    if green.value:
        _library().cuCtxFromGreenCtx(byref(context), green)
    return context.value or 0


@contextlib.contextmanager
def inside(context: int) -> Iterator[None]:
    """Make a context current on the calling thread, and then restore what was."""
    if current_context() == context:
        yield
        return
    call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        bindings().cuCtxPopCurrent()
