"""Arrays of other libraries, such as NumPy and CuPy. They come and go by DLPack, without a copy."""

import sys
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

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
    back = (
        Tensor.numpy if library == "numpy" else getattr(sys.modules[library], "from_dlpack", None)
    )
    if back is None:
        raise OpkilnError(f"{name}: {library} has no from_dlpack; pass torch.from_dlpack(array)")
    tensors = tuple(None if x is None else _tensor(name, x, written=False) for x in arrays)
    result = function(tensors, tuple(_tensor(name, x, written=True) for x in outs) or None)
    if outs:
        return out
    return back(result) if isinstance(result, Tensor) else type(result)(map(back, result))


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
    # A tensor has none of these forms.
    is_odd = any(stride < 0 for stride in getattr(array, "strides", ())) or (
        is_numpy and not (array.flags.aligned and array.dtype.isnative)
    )
    if written and (is_odd or (is_numpy and not array.flags.writeable)):
        raise OpkilnError(
            f"{name}: out= must be writable, aligned, in this machine's byte order and not reversed"
        )
    if is_odd:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        dtype = getattr(array, "dtype", "unknown")
        raise OpkilnError(f"{name}: cannot share an array of dtype {dtype}: {error}") from error
