"""The one rule for "correct": element by element against float64, within a bound that is earned.

    |result - reference| <= 2 eps (|reference| + stored) + (8 + n / 4) wide_eps size + floor

`eps` belongs to the tensor's dtype and `wide_eps` to the dtype of the arithmetic. `size` is the
sum of the magnitudes of the `n` terms behind the element, and `stored` is the part of it that
passed through the tensor's dtype on the way. n / 4 is the worst that a plain loop can do with
terms of one size; past LONGEST_LINEAR terms it grows with the square root. `floor` is the
underflow level. NaN and infinity must sit where the reference has them. Integers and moved data
must be exact.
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
_FEWEST_FOR_RMS = 24  # with fewer elements that count, an RMS error is mostly luck
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Expected:
    value: Tensor
    dtype: torch.dtype
    terms: Terms | None  # None: every bit must match `value`

    def bound(self, stepwise: bool = False) -> Tensor:
        """`stepwise` is for code that stores every intermediate result, as eager PyTorch does."""
        assert self.terms is not None
        size, number, stored = self.terms
        own, wide = torch.finfo(self.dtype), torch.finfo(widened(self.dtype))
        growth = number if number <= LONGEST_LINEAR else math.sqrt(number * LONGEST_LINEAR)
        bound = self.value.abs().add_(stored).mul_(2 * own.eps)
        bound += size * ((8 + growth / 4) * wide.eps + stepwise * own.eps)
        return bound.nan_to_num_(0.0, math.inf).add_(_floor(self.dtype))


def _floor(dtype: torch.dtype) -> float:
    """Arithmetic may flush its subnormals; float16 reaches its own, which are then a few steps."""
    own = torch.finfo(dtype)
    return max(4 * torch.finfo(widened(dtype)).tiny, 4 * own.tiny * own.eps)


def is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def in_float64(x: Tensor) -> Tensor:
    if not is_inexact(x.dtype):
        return x
    return x.to(torch.complex128 if x.is_complex() else torch.float64, copy=True)


def as_bits(x: Tensor) -> Tensor:
    """A view as integers of the same size. complex128 has none, and stays as it is."""
    return x.view(_BITS.get(x.element_size(), x.dtype))


def same_bits(a: Tensor, b: Tensor) -> bool:
    return not bool(_differing_bits(a, b).any())


def _differing_bits(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.complex128:
        return (as_bits(torch.view_as_real(a)) != as_bits(torch.view_as_real(b))).any(-1)
    return as_bits(a) != as_bits(b)


def wrong_elements(got: Tensor, expected: Expected, stepwise: bool = False) -> Tensor:
    value = expected.value
    if expected.terms is None:
        return _differing_bits(got, value.view(expected.dtype))
    wide = in_float64(got)
    close = ((wide - value).abs() <= expected.bound(stepwise)) & wide.isfinite() & value.isfinite()
    # Rounding to the dtype is right too where it overflows.
    return ~(close | (got == value.to(got.dtype)) | (wide.isnan() & value.isnan()))


def mismatch(got: object, expected: Expected, stepwise: bool = False) -> str | None:
    """What is wrong with `got`, or None if it is right."""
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
    """A default variant's second bar: twice PyTorch's RMS error, plus a unit in the last place."""
    if expected.terms is None or expected.dtype == expected.value.dtype:
        return None  # in float64 PyTorch is the reference, and has no error to compare with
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
    """How many elements of equal size would weigh in an RMS as these do."""
    weights = (x.abs() / x.abs().max()).square()
    return float(weights.sum().square() / weights.square().sum())


def _rms(x: Tensor) -> float:
    largest = float(x.abs().max())
    return largest * math.sqrt(float((x.abs() / largest).square().mean())) if largest else 0.0


def first_mismatch(
    got: Sequence[Any], expected: Sequence[Expected], stepwise: bool = False
) -> str | None:
    if len(got) != len(expected):
        return f"got {len(got)} tensors, expected {len(expected)}"
    problems = (mismatch(*pair, stepwise) for pair in zip(got, expected, strict=True))
    return next(filter(None, problems), None)
