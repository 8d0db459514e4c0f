"""The accuracy rule: each element must lie within its own bound of a float64 reference.

`Expected.bound` is the formula, and docs/architecture.md explains its symbols. Its n / 4 is the
worst that a plain loop can do with n terms of one size. NaN and infinity must sit where the
reference has them. Integers and moved data must be exact.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from opkiln.core.contract import Terms
from opkiln.core.dtypes import dtype_name, widened

# Past this many terms the bound grows with the square root, and may hide a dropped term.
LONGEST_LINEAR = 4096
_FEWEST_FOR_RMS = 24  # With a smaller effective sample size, an RMS error is mostly luck.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Expected:
    """The reference for one output, with what is needed to bound the error of each element."""

    value: Tensor
    dtype: torch.dtype
    terms: Terms | None  # With None, every bit must match `value`.

    def bound(self, stepwise: bool = False) -> Tensor:
        """Return the error that each element is allowed.

        `stepwise` widens it for code that rounds every intermediate result to the tensor's dtype,
        as eager PyTorch does.
        """
        assert self.terms is not None
        size, number, stored = self.terms
        own, wide = torch.finfo(self.dtype), torch.finfo(widened(self.dtype))
        growth = number if number <= LONGEST_LINEAR else math.sqrt(number * LONGEST_LINEAR)
        bound = self.value.abs().add_(stored).mul_(2 * own.eps)
        bound += size * ((8 + growth / 4) * wide.eps + (own.eps if stepwise else 0))
        return bound.nan_to_num_(0.0, math.inf).add_(_floor(self.dtype))


def _floor(dtype: torch.dtype) -> float:
    """Return the absolute error that underflow may cause.

    The arithmetic may flush its subnormals to zero. float16 has subnormals of its own well above
    that level, and is allowed four steps between them.
    """
    own = torch.finfo(dtype)
    return max(4 * torch.finfo(widened(dtype)).tiny, 4 * own.tiny * own.eps)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def in_float64(x: Tensor) -> Tensor:
    if not is_inexact(x.dtype):
        return x
    return x.to(torch.complex128 if x.is_complex() else torch.float64, copy=True)


def as_bits(x: Tensor) -> Tensor:
    """View a tensor as integers of the same size. complex128 has none, and is left as it is."""
    return x.view(_BITS.get(x.element_size(), x.dtype))


def same_bits(a: Tensor, b: Tensor) -> bool:
    return not bool(_differing_bits(a, b).any())


def _differing_bits(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.complex128:
        return (as_bits(torch.view_as_real(a)) != as_bits(torch.view_as_real(b))).any(-1)
    return as_bits(a) != as_bits(b)


def wrong_elements(got: Tensor, expected: Expected, stepwise: bool = False) -> Tensor:
    """Return a mask of the elements that break the accuracy rule."""
    value = expected.value
    if expected.terms is None:
        return _differing_bits(got, value.view(expected.dtype))
    wide = in_float64(got)
    close = ((wide - value).abs() <= expected.bound(stepwise)) & wide.isfinite() & value.isfinite()
    # Rounding to the dtype is right too where it overflows.
    return ~(close | (got == value.to(got.dtype)) | (wide.isnan() & value.isnan()))


def mismatch(got: object, expected: Expected, stepwise: bool = False) -> str | None:
    """Say what is wrong with `got`, or return None if it is right."""
    value = expected.value
    if not isinstance(got, Tensor):
        return f"got {type(got).__name__}, expected a tensor"
    if (got.shape, got.dtype, got.device) != (value.shape, expected.dtype, value.device):
        return f"got {_described(got, got.dtype)}, expected {_described(value, expected.dtype)}"
    wrong = wrong_elements(got.detach(), expected, stepwise)
    if not (count := int(wrong.sum())):
        return None
    bound = expected.bound(stepwise) if expected.terms else None
    value = value if expected.terms else value.view(expected.dtype)
    first = int(wrong.flatten().to(torch.uint8).argmax())
    index = tuple(map(int, numpy.unravel_index(first, wrong.shape)))
    allowed = "" if bound is None else f" within {bound[index].item():.2g}"
    return (
        f"{count} of {wrong.numel()} elements are wrong; the first, at {index}, "
        f"is {got[index].item()!r} and should be {value[index].item()!r}{allowed}"
    )


def _described(x: Tensor, dtype: torch.dtype) -> str:
    return f"{dtype_name(dtype)} {tuple(x.shape)} on {x.device}"


def worse_than_pytorch(got: Tensor, pytorch: Tensor, expected: Expected) -> str | None:
    """Complain if the RMS error is over twice PyTorch's plus a unit in the last place.

    Only a default variant on real hardware is held to this, on top of the accuracy rule.
    """
    if expected.terms is None or expected.dtype == expected.value.dtype:
        return None  # In float64 PyTorch is the reference, and has no error to compare with.
    finite = expected.value.isfinite() & got.isfinite() & pytorch.isfinite()
    value = expected.value[finite]
    if value.numel() < _FEWEST_FOR_RMS or _elements_that_count(value) < _FEWEST_FOR_RMS:
        return None
    ours, theirs = (_rms(in_float64(x.detach()[finite]) - value) for x in (got, pytorch))
    unit = torch.finfo(expected.dtype).eps * _rms(value) + _floor(expected.dtype)
    if ours <= 2 * theirs + unit:
        return None
    return f"the RMS error is {ours:.2g}, against PyTorch's {theirs:.2g}"


def _elements_that_count(x: Tensor) -> float:
    """Return the effective sample size: how many equal elements would weigh as much in an RMS."""
    weights = (x.abs() / x.abs().max()).square()
    return float(weights.sum().square() / weights.square().sum())


def _rms(x: Tensor) -> float:
    largest = float(x.abs().max())
    return largest * math.sqrt(float((x.abs() / largest).square().mean())) if largest else 0.0


def first_mismatch(
    got: Sequence[Any], expected: Sequence[Expected], stepwise: bool = False
) -> str | None:
    """Say what is wrong with the first wrong output, or return None if all are right."""
    if len(got) != len(expected):
        return f"got {len(got)} tensors, expected {len(expected)}"
    problems = (mismatch(*pair, stepwise) for pair in zip(got, expected, strict=True))
    return next(filter(None, problems), None)
