"""Sets of dtypes, and their names in messages, in C++ and in Triton."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from opkiln.core.errors import OpkilnError

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8)
COMPLEX = (torch.complex64, torch.complex128)
REALS = (*FLOATS, *INTEGERS, torch.bool)
NUMBERS = (*REALS, *COMPLEX)

# Data movement needs only an element's size, so it takes whatever this PyTorch can store.
_STORAGE_ONLY = (
    "uint16 uint32 uint64 complex32 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz "
    "float8_e8m0fnu"
)
EVERY_DTYPE: tuple[torch.dtype, ...] = (
    *NUMBERS,
    *(getattr(torch, name) for name in _STORAGE_ONLY.split()),
)


class _Element(NamedTuple):
    cpp: str | None  # as backends/include/numeric.h names it
    triton: str | None
    arithmetic: torch.dtype | None = None  # what it is computed in, if not itself


_ELEMENTS = {
    torch.float32: _Element("float", "fp32"),
    torch.float64: _Element("double", "fp64"),
    torch.float16: _Element("f16", "fp16", torch.float32),
    torch.bfloat16: _Element("bf16", "bf16", torch.float32),
    torch.float8_e4m3fn: _Element(None, "fp8e4nv", torch.float32),
    torch.float8_e5m2: _Element(None, "fp8e5", torch.float32),
    torch.int8: _Element("i8", "i8"),
    torch.int16: _Element("i16", "i16"),
    torch.int32: _Element("i32", "i32"),
    torch.int64: _Element("i64", "i64"),
    torch.uint8: _Element("u8", "u8"),
    torch.uint16: _Element("u16", "u16"),
    torch.uint32: _Element("u32", "u32"),
    torch.uint64: _Element("u64", "u64"),
    torch.bool: _Element("bool", "u8"),
    torch.complex64: _Element("Complex<float>", None),
    torch.complex128: _Element("Complex<double>", None),
}
_UNLISTED = _Element(None, None)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(map(dtype_name, dtypes))


def cpp_type(dtype: torch.dtype) -> str:
    return _known(_ELEMENTS.get(dtype, _UNLISTED).cpp, dtype, "C++")


def triton_type(dtype: torch.dtype) -> str:
    return _known(_ELEMENTS.get(dtype, _UNLISTED).triton, dtype, "Triton")


def _known(name: str | None, dtype: torch.dtype, language: str) -> str:
    if name is None:
        raise OpkilnError(
            f"{dtype_name(dtype)} has no element type in opkiln's {language} kernels; "
            "pass its bits as an unsigned integer of the same size"
        )
    return name


def cpp_bits(dtype: torch.dtype) -> str:
    """Return the C++ type that moves one element with every bit kept."""
    return f"u{8 * dtype.itemsize}"


def widened(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype that arithmetic runs in: floats of 16 bits or fewer widen to float32."""
    return _ELEMENTS.get(dtype, _UNLISTED).arithmetic or dtype
