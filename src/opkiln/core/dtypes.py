"""Sets of dtypes, and their names in messages and in C++."""

from collections.abc import Iterable

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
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

# These names are defined in backends/include/numeric.h.
_CPP_NAMES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.uint16: "u16",
    torch.uint32: "u32",
    torch.uint64: "u64",
    torch.bool: "bool",
    torch.complex64: "Complex<float>",
    torch.complex128: "Complex<double>",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_names(dtypes: Iterable[torch.dtype]) -> str:
    return ", ".join(map(dtype_name, dtypes))


def cpp_type(dtype: torch.dtype) -> str:
    return _CPP_NAMES[dtype]


def cpp_bits(dtype: torch.dtype) -> str:
    """The C++ type that moves one element with every bit kept."""
    return f"u{8 * dtype.itemsize}"


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic runs in: 16-bit floats widen to float32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
