"""Argument checks that several contracts share. Dispatch adds the operator's name to an error."""

import numbers
from typing import Any

import torch

from opkiln.core.dtypes import dtype_name, dtype_names, widened
from opkiln.core.errors import DimensionError, OpkilnError
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch.planning import is_integer

UNWANTED = dense((0,), torch.float32)  # A schema has no optional results, so this stands for none.


def checked_dim(dim: int, x: TensorInfo) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor takes 0 and -1."""
    rank = max(x.rank, 1)
    if not -rank <= dim < rank:
        raise DimensionError(
            f"dim {dim} is out of range for shape {x.shape}; it must be from {-rank} to {rank - 1}"
        )
    return dim % rank


def real_number(op: str, name: str, value: Any) -> float:
    if not isinstance(value, (float, numbers.Real, torch.SymFloat)):
        raise OpkilnError(f"{op}: {name} must be a number, got {type(value).__name__}")
    return float(value)


def broadcast_shape(a: TensorInfo, b: TensorInfo) -> Shape:
    rank = max(a.rank, b.rank)
    padded = [(1,) * (rank - info.rank) + info.shape for info in (a, b)]
    pairs = list(zip(*padded, strict=True))
    if any(p != 1 and q != 1 and p != q for p, q in pairs):
        raise OpkilnError(
            f"shapes {a.shape} and {b.shape} do not broadcast; "
            "counting from the last, sizes must be equal or 1"
        )
    return tuple(q if p == 1 else p for p, q in pairs)


def promoted_dtype(
    a: TensorInfo, b: TensorInfo | complex, default: torch.dtype = torch.float32
) -> torch.dtype:
    """`torch.result_type`: a 0-d tensor or a number decides only if it is of a higher kind."""
    if isinstance(b, TensorInfo):
        if (a.rank == 0) == (b.rank == 0):
            return torch.promote_types(a.dtype, b.dtype)
        strong, weak = (a.dtype, b.dtype) if a.rank else (b.dtype, a.dtype)
    else:
        by_type = {bool: torch.bool, int: torch.int64, float: default}
        wide_complex = torch.complex128 if default == torch.float64 else torch.complex64
        strong, weak = a.dtype, by_type.get(type(b), wide_complex)
    if _kind(weak) <= _kind(strong):
        return strong
    if weak.is_complex and strong.is_floating_point:
        return torch.complex32 if strong == torch.float16 else strong.to_complex()
    return weak


def _kind(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def check_alike(a: TensorInfo, b: TensorInfo) -> None:
    if a.shape != b.shape or a.dtype != b.dtype:
        raise OpkilnError(
            f"both tensors must have the same shape and dtype, got {dtype_name(a.dtype)} "
            f"{a.shape} and {dtype_name(b.dtype)} {b.shape}"
        )


def check_same_dtype(*tensors: TensorInfo | None) -> None:
    """Check the operands of a product, which autocast would have cast to one dtype."""
    dtypes = [info.dtype for info in tensors if info is not None]
    if len(set(dtypes)) > 1:
        raise OpkilnError(f"the dtypes must match outside autocast, got {dtype_names(dtypes)}")


def check_given(name: str, given: TensorInfo, wanted: TensorInfo) -> None:
    if given.shape != wanted.shape or given.dtype != wanted.dtype:
        raise OpkilnError(
            f"{name} must be {dtype_name(wanted.dtype)} of shape {wanted.shape}, "
            f"got {dtype_name(given.dtype)} of shape {given.shape}"
        )


def integers(op: str, name: str, value: Any) -> tuple[Any, ...]:
    """Turn one integer or a sequence of them into a tuple that can stand in a plan's key."""
    values = tuple(value) if isinstance(value, (tuple, list, range)) else (value,)
    for each in values:
        if type(each) is not int:
            break
    else:
        return values  # the usual case, at a tenth of the cost
    if not all(is_integer(each) for each in values):
        raise OpkilnError(f"{op}: {name} must be an integer or a list of integers, got {value!r}")
    return tuple(each if isinstance(each, (int, torch.SymInt)) else int(each) for each in values)


def check_parameter(name: str, parameter: TensorInfo, x: TensorInfo) -> None:
    """A layer's parameter has the dtype of x, or is float32 beside a 16-bit x."""
    if parameter.dtype not in (x.dtype, widened(x.dtype)):
        raise OpkilnError(
            f"the dtypes must match, though 16-bit input may have a float32 {name}; "
            f"got {dtype_name(x.dtype)} and {dtype_name(parameter.dtype)}"
        )


def infer_norm(
    x: TensorInfo, weight: TensorInfo | None, bias: TensorInfo | None, eps: complex = 0
) -> TensorInfo:
    if x.rank == 0:
        raise OpkilnError("x must have at least one dimension, got shape ()")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is None:
            continue
        if parameter.shape != x.shape[-1:]:
            raise OpkilnError(
                f"x must be (..., n) and {name} (n,), got {x.shape} and {parameter.shape}"
            )
        check_parameter(name, parameter, x)
    if isinstance(eps, complex):
        raise OpkilnError("eps must be real, got a complex number")
    return dense(x.shape, x.dtype)
