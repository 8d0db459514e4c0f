"""The accuracy rule: each element must lie within its own bound of a float64 reference.

`Expected.bound` is the formula, and docs/architecture.md explains its symbols. Its n / 4 is the
worst that a plain loop can do with n terms of one size. NaN and infinity must sit where the
reference has them. Integers and moved data must be exact.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
from torch import Tensor

from opkiln.core.contract import Terms
from opkiln.core.dtypes import dtype_name, widened

# Past this many terms the bound grows with the square root, and may hide a dropped term.
LONGEST_LINEAR = 4096
_FEWEST_FOR_RMS = 24  # With a smaller effective sample size, an RMS error is mostly luck.
# This many elements are compared at a time, to stay in a CPU's cache or a GPU's memory.
_PIECES = {"cpu": 1 << 18, "cuda": 1 << 26}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Expected:
    """The reference for one output, with what is needed to bound the error of each element."""

    value: Tensor
    dtype: torch.dtype
    terms: Terms | None  # With None, every bit must match `value`.
    is_exact: bool = False  # No step of a right kernel rounds, so the bound is 0.
    tolerance: tuple[float, float] | None = None  # An error within this atol and rtol passes too.

    def loosened(self, atol: float, rtol: float) -> "Expected":
        """Let a float be right by this tolerance as well. Integers stay exact."""
        if not is_inexact(self.dtype):
            return self
        if self.terms is None:
            value = in_float64(self.value.view(self.dtype))
            return Expected(value, self.dtype, Terms(), True, (atol, rtol))
        return replace(self, tolerance=(atol, rtol))

    def flattened(self) -> "Expected":
        return self._mapped(lambda x: x.expand(self.value.shape).reshape(-1))

    def at(self, index: Any) -> "Expected":
        """Return some elements of a flattened output."""
        return self._mapped(lambda x: x[index])

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> "Expected":
        parts: Any = (function(x) if isinstance(x, Tensor) else x for x in self.terms or ())
        return replace(self, value=function(self.value), terms=self.terms and Terms(*parts))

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
        bound = bound.zero_() if self.is_exact else bound.nan_to_num_(0.0, math.inf)
        if self.tolerance:
            bound = bound.maximum(self.tolerance[0] + self.tolerance[1] * self.value.abs())
        return bound.add_(_floor(self.dtype))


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
    if got.numel() > (size := _PIECES.get(got.device.type, got.numel())):
        flat, pieces = expected.flattened(), enumerate(got.reshape(-1).split(size))
        masks = [
            wrong_elements(piece, flat.at(slice(i * size, (i + 1) * size)), stepwise)
            for i, piece in pieces
        ]
        return torch.cat(masks).view(got.shape)
    wide = in_float64(got)
    excess = (wide - value).abs().sub_(expected.bound(stepwise))
    if not excess.numel() or excess.max() <= 0:  # An infinity or a NaN on either side fails this.
        return torch.zeros_like(excess, dtype=torch.bool)
    close = (excess <= 0) & wide.isfinite() & value.isfinite()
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
    if not (count := int(wrong.count_nonzero())):
        return None
    value = value if expected.terms else value.view(expected.dtype)
    first = int(wrong.flatten().to(torch.uint8).argmax())
    index = tuple(map(int, numpy.unravel_index(first, wrong.shape)))
    bound = expected.flattened().at([first]).bound(stepwise) if expected.terms else None
    allowed = "" if bound is None else f" within {bound.item():.2g}"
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
