"""NVIDIA's libdevice for the interpreter. A function of floats is computed in float64."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    return lambda x: function(torch.tensor(x, device="cpu")).numpy()


def _norm(*parts: Any) -> Any:
    return numpy.sqrt(sum(part * part for part in parts))


_IN_NUMPY = (
    "cbrt ceil copysign cos cosh exp exp2 expm1 fabs floor fmod hypot isinf isnan ldexp log log10 "
    "log1p log2 rint signbit sin sinh sqrt tan tanh trunc"
)
_IN_TORCH = "acos acosh asin asinh atan atanh erf erfc erfinv lgamma rsqrt"
_OF_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(numpy, name) for name in _IN_NUMPY.split()},
    **{name: _from_torch(getattr(torch, name)) for name in _IN_TORCH.split()},
    "atan2": numpy.arctan2,
    "cospi": lambda x: numpy.cos(math.pi * numpy.fmod(x, 2)),
    "sinpi": lambda x: numpy.sin(math.pi * numpy.fmod(x, 2)),
    "cyl_bessel_i0": _from_torch(torch.special.i0),
    "cyl_bessel_i1": _from_torch(torch.special.i1),
    "erfcx": _from_torch(torch.special.erfcx),
    "normcdf": _from_torch(torch.special.ndtr),
    "normcdfinv": _from_torch(torch.special.ndtri),
    "exp10": lambda x: 10.0**x,
    "fdim": lambda x, y: numpy.maximum(x - y, 0),
    "fma": lambda x, y, z: x * y + z,
    "saturate": lambda x: numpy.fmin(numpy.fmax(x, 0), 1),
    "rcbrt": lambda x: 1 / numpy.cbrt(x),
    "rhypot": lambda x, y: 1 / numpy.hypot(x, y),
    "scalbn": numpy.ldexp,
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("pow", "powi"), numpy.power),
    **dict.fromkeys(("finite", "isfinite"), numpy.isfinite),
    **dict.fromkeys(("nearbyint", "llrint"), numpy.rint),
    **dict.fromkeys(
        ("round", "llround"), lambda x: numpy.trunc(x + numpy.copysign(0.5 - 2**-54, x))
    ),
    **dict.fromkeys(("fadd", "dadd"), numpy.add),
    **dict.fromkeys(("fsub", "dsub"), numpy.subtract),
    **dict.fromkeys(("fmul", "dmul"), numpy.multiply),
    **dict.fromkeys(("fdiv", "ddiv", "fdivide"), numpy.divide),
    **dict.fromkeys(("frcp", "drcp"), numpy.reciprocal),
    **dict.fromkeys(("fsqrt", "dsqrt"), numpy.sqrt),
    "frsqrt": lambda x: 1 / numpy.sqrt(x),
}
_OF_BITS: dict[str, Callable[[int, int], int]] = {
    "popc": lambda x, _: x.bit_count(),
    "clz": lambda x, width: width - x.bit_length(),
    "ffs": lambda x, _: (x & -x).bit_length(),
    "brev": lambda x, width: int(f"{x:0{width}b}"[::-1], 2),
}
_ROUNDINGS = {"rn": numpy.rint, "rz": numpy.trunc, "rd": numpy.floor, "ru": numpy.ceil}


def call(symbol: str, operands: Sequence[Any], dtype: Any) -> Any:
    """Return the function's values, or None if it is not modelled."""
    name, first = re.sub("^__nv_(fast_)?", "", symbol), operands[0]
    if "_as_" in name:
        return first.view(dtype)
    if name in ("abs", "llabs"):
        return numpy.abs(first)
    if name.startswith("nextafter"):
        return numpy.nextafter(*operands)
    if of_bits := _OF_BITS.get(name.removesuffix("ll")):
        unsigned = first.view(f"u{first.itemsize}")
        apply = numpy.vectorize(lambda x: of_bits(int(x), 8 * first.itemsize), [numpy.uint64])
        return apply(unsigned).astype(dtype)
    if to_integer := re.fullmatch(r"(?:float|double)2u?(?:int|ll)_(r.)", name):
        whole, limits = _ROUNDINGS[to_integer[1]](first.astype(numpy.float64)), numpy.iinfo(dtype)
        inside = numpy.nan_to_num(whole).clip(limits.min).astype(dtype)
        return numpy.where(whole >= limits.max, dtype.type(limits.max), inside)
    if re.fullmatch(r"\w+2(float|double)_rn", name):
        return first.astype(dtype)
    name = name.removesuffix("_rn")
    # The last letter may name the type, as in expf and isnand.
    function = _OF_FLOATS.get(name) or (name[-1] in "fd" and _OF_FLOATS.get(name[:-1]))
    wide = [x.astype(numpy.float64) if x.dtype.kind == "f" else x for x in operands]
    return function(*wide).astype(dtype) if function else None
