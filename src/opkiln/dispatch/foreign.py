"""Arrays of other libraries, such as NumPy and CuPy. They come and go by DLPack, without a copy."""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import OpkilnError
from opkiln.core.signature import Arguments, as_tuple


def is_foreign(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(type(value), "__dlpack__")


def through_tensors(
    name: str, function: Callable[[Arguments, Any], Any], arrays: Arguments, out: Any = None
) -> Any:
    """`function(tensors, out)`, with its results as arrays of the same library."""
    outs = () if out is None else as_tuple(out)
    libraries = {_library(x) for x in arrays + outs if x is not None}
    if len(libraries) > 1:
        listed = " and ".join(sorted(libraries))
        raise OpkilnError(f"{name}: all arrays must be of one library, got {listed}")
    (library,) = libraries
    if library == "paddle":
        raise OpkilnError(f"{name}: for Paddle's tensors, call opkiln.paddle.{name}")
    back = _way_back(name, library, next(x for x in arrays if x is not None))
    tensors = tuple(None if x is None else _tensor(name, x, written=False) for x in arrays)
    written = tuple(_tensor(name, x, written=True) for x in outs)
    result = function(tensors, written or None)
    if not outs and isinstance(result, Tensor):
        return _guarded(back(result), arrays)
    if not outs:
        return type(result)(map(back, result))
    # DLPack orders streams only in an exchange, so this makes the library's wait for the kernel.
    for tensor in written:
        if tensor.is_cuda:
            back(tensor)
    return out


def _guarded(result: Any, arrays: Arguments) -> Any:
    """A view of a read-only array, as `reshape` gives, is read-only too."""
    read_only = (x for x in arrays if isinstance(x, numpy.ndarray) and not x.flags.writeable)
    if any(numpy.may_share_memory(result, x) for x in read_only):
        result.flags.writeable = False
    return result


def _way_back(name: str, library: str, array: Any) -> Callable[[Tensor], Any]:
    """Return the function that turns a result into an array like this one."""
    if library == "numpy":
        return Tensor.numpy
    is_standard = hasattr(array, "__array_namespace__")
    namespace = array.__array_namespace__() if is_standard else sys.modules[library]
    if not hasattr(namespace, "from_dlpack"):
        raise OpkilnError(f"{name}: {library} has no from_dlpack; pass torch.from_dlpack(array)")

    def back(tensor: Tensor) -> Any:
        converted = namespace.from_dlpack(tensor)
        if (
            getattr(getattr(converted, "dtype", None), "itemsize", tensor.itemsize)
            < tensor.itemsize
        ):
            raise OpkilnError(
                f"{name}: the result is {dtype_name(tensor.dtype)}, which {library} would cut to "
                f"{converted.dtype}; turn on its 64-bit types"
            )
        return converted

    return back


def _library(array: Any) -> str:
    """That of the first class to have DLPack, so that subclasses count as their bases."""
    owners = [each for each in type(array).__mro__ if "__dlpack__" in vars(each)]
    if not owners:
        return type(array).__name__
    return owners[-1].__module__.partition(".")[0]


def _tensor(name: str, array: Any, written: bool) -> Tensor:
    if isinstance(array, numpy.ma.MaskedArray):
        raise OpkilnError(f"{name}: a masked array's mask would be ignored; pass array.filled()")
    is_numpy = isinstance(array, numpy.ndarray)
    strides = getattr(array, "strides", None) or ()
    # A tensor has none of these forms.
    is_odd = any(stride < 0 for stride in strides) or (
        is_numpy
        and not (array.flags.aligned and array.dtype.isnative and _are_whole(strides, array))
    )
    if written and (is_odd or (is_numpy and not array.flags.writeable)):
        raise OpkilnError(
            f"{name}: out= must be writable, aligned, in this machine's byte order and not reversed"
        )
    if written and _library(array) in ("jax", "jaxlib"):
        raise OpkilnError(f"{name}: JAX's arrays never change, so leave out out=")
    if is_odd:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    elif is_numpy and not array.flags.writeable:
        array = _marked_writable(array)
    try:
        return torch.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        dtype = getattr(array, "dtype", "unknown")
        raise OpkilnError(f"{name}: cannot share an array of dtype {dtype}: {error}") from error


def _are_whole(strides: tuple[int, ...], array: Any) -> bool:
    """Tell whether the strides are whole elements, which those of a record's field need not be."""
    return all(stride % max(array.itemsize, 1) == 0 for stride in strides)


def _marked_writable(array: Any) -> Any:
    """NumPy 1 shares no read-only array. This view of the same memory is only ever read."""
    interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
    return numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
