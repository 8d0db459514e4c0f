"""Make Triton's interpreter behave as a GPU does, so that kernels need no code for its sake.

As it comes, it truncates to bfloat16 and multiplies bfloat16's bits as integers, gives every
`tl.dot` full precision, reads zeros under a mask, and follows any pointer.
"""

import dataclasses
import functools
import types
from typing import Any

import numpy
import triton.language as tl
from triton.language import core  # noqa: F401 (`_patch_lang` patches the modules that it sees here)
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from opkiln.core.errors import OutOfBoundsError

_FLOAT8 = (tl.float8e5, tl.float8e4nv)
# Those of the running plan: address, bytes, name, and whether it may be written.
# While there are none, accesses are not checked.
buffers: list[Any] = []


class Builder(InterpreterBuilder):  # type: ignore[misc]
    def cast_impl(self, source: Any, to: Any) -> Any:
        if to.scalar in _FLOAT8:
            return TensorHandle(_float8_bits(_numbers(source), to.scalar), to.scalar)
        if to.scalar == tl.bfloat16:
            return TensorHandle(_bfloat16_bits(_numbers(source).astype(numpy.float32)), tl.bfloat16)
        return TensorHandle(_numbers(source).astype(interpreter._get_np_dtype(to)), to.scalar)

    def create_int_to_ptr(self, address: Any, to: Any) -> Any:
        """An address under 4 GiB, as on the heap of some builds of Python, comes in 32 bits."""
        unsigned = address.data.view(f"u{address.data.itemsize}")
        return TensorHandle(unsigned.astype(numpy.uint64), to.scalar)

    def binary_op(self, left: Any, right: Any, operation: Any) -> Any:
        if left.dtype.scalar != tl.bfloat16 or left.data.dtype == bool:
            return super().binary_op(left, right, operation)
        result = operation(_numbers(left), _numbers(right))
        if result.dtype == bool:
            return TensorHandle(result, tl.int1)
        return TensorHandle(_bfloat16_bits(result), tl.bfloat16)

    def create_fp_to_fp(self, source: Any, to: Any, rounding: Any) -> Any:
        is_ours = to.scalar in (tl.bfloat16, *_FLOAT8) or source.dtype.scalar in _FLOAT8
        if is_ours and getattr(rounding, "name", "RTNE") == "RTNE":
            return self.cast_impl(source, to)
        return super().create_fp_to_fp(source, to, rounding)

    # Unless a kernel asks otherwise, a GPU's minimum and maximum ignore a NaN. Triton 3.6's do not.
    def create_minnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, numpy.fmin)

    def create_maxnumf(self, left: Any, right: Any) -> Any:
        return self.binary_op(left, right, numpy.fmax)

    def create_fneg(self, x: Any) -> Any:
        return self.cast_impl(TensorHandle(-_numbers(x), tl.float64), x.dtype)

    def get_bf16(self, value: float) -> Any:
        return TensorHandle(_bfloat16_bits(numpy.array([value], numpy.float32)), tl.bfloat16)

    def create_dot(self, a: Any, b: Any, sums: Any, precision: Any, _: Any) -> Any:
        left, right = (_numbers(x).astype(sums.data.dtype) for x in (a, b))
        if a.dtype.scalar != tl.float32 or precision.name == "IEEE":
            product = left @ right
        elif precision.name == "TF32":
            product = _tf32(left) @ _tf32(right)
        else:
            big_left, big_right = _tf32(left, rounded=True), _tf32(right, rounded=True)
            small = _tf32(left - big_left) @ big_right + big_left @ _tf32(right - big_right)
            product = big_left @ big_right + numpy.where(numpy.isnan(small), 0, small)
        return TensorHandle(product + sums.data, sums.dtype.scalar)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *a: Any, **k: Any) -> Any:
        _check(pointers, mask, writes=False)
        if other is None:  # On a GPU these lanes hold anything; here, NaN or -1.
            dtype = numpy.dtype(interpreter._get_np_dtype(pointers.get_element_ty()))
            poison = numpy.full(pointers.data.shape, -1, f"i{dtype.itemsize}").view(dtype)
            other = TensorHandle(poison, pointers.get_element_ty())
        return super().create_masked_load(pointers, mask, other, *a, **k)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        _check(pointers, mask, writes=True)
        return super().create_masked_store(pointers, value, mask, *rest)


def _numbers(handle: Any) -> Any:
    if handle.dtype.scalar in _FLOAT8:
        return _float8_values(handle.dtype.scalar)[handle.data]
    if handle.dtype.scalar != tl.bfloat16:
        return handle.data
    return (handle.data.astype(numpy.uint32) << 16).view(numpy.float32)


def _bfloat16_bits(x: Any) -> Any:
    """Rounded to nearest, ties to even."""
    bits = x.view(numpy.uint32)
    rounded = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    return numpy.where(numpy.isnan(x), 0x7FFF, rounded).astype(numpy.uint16)


@functools.cache
def _float8_values(dtype: Any) -> Any:
    """Return the value of each of the 256 patterns of bits."""
    bits = numpy.arange(256, dtype=numpy.uint16)
    if dtype == tl.float8e5:
        return (bits << 8).view(numpy.float16).astype(numpy.float32)
    # Moved into a float16, an e4m3 number is 256 times too small.
    values = (bits >> 7 << 15 | (bits & 127) << 7).view(numpy.float16).astype(numpy.float32) * 256
    return numpy.where(bits & 127 == 127, numpy.float32("nan"), values)


def _float8_bits(x: Any, dtype: Any) -> Any:
    """Rounded to nearest, ties to even, and limited to the largest finite number."""
    values = _float8_values(dtype)[:128]
    finite = values[numpy.isfinite(values)]
    middles = (finite[:-1] + finite[1:]) / 2
    low, high = (middles.searchsorted(numpy.abs(x), side) for side in ("left", "right"))
    bits = numpy.where(low % 2, high, low) | numpy.signbit(x) << 7
    return numpy.where(numpy.isnan(x), 127, bits).astype(numpy.uint8)


def _tf32(x: Any, rounded: bool = False) -> Any:
    bits = (x.view(numpy.uint32) + numpy.uint32(0x1000 * rounded)) & numpy.uint32(0xFFFFE000)
    return numpy.where(numpy.isnan(x), x, bits.view(numpy.float32))


def _check(pointers: Any, mask: Any, writes: bool) -> None:
    """Raise unless the whole access stays within one buffer."""
    used = pointers.data[numpy.asarray(getattr(mask, "data", mask), bool)]
    if not used.size or not buffers:
        return
    first = int(used.min())
    last = int(used.max()) + max(1, pointers.get_element_ty().primitive_bitwidth // 8)
    holders = [each for each in buffers if each[0] <= first and last <= each[0] + each[1]]
    if any(is_written or not writes for *_, is_written in holders):
        return
    if holders:
        raise RuntimeError(f"a store to {holders[0][2]}")
    start, nbytes, name, _ = min(buffers, key=lambda each: abs(each[0] + each[1] // 2 - first))
    raise OutOfBoundsError(
        f"a {'store to' if writes else 'load from'} bytes {first - start} to "
        f"{last - start} of {name}, which has {nbytes}"
    )


@functools.cache
def install() -> None:
    builder = interpreter.interpreter_builder
    builder.__class__ = Builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # The language is patched once, where the interpreter would do it for every launch and call.
    interpreter._patch_lang(_check)  # Any function of this module would do.
    interpreter._patch_lang = lambda _: types.SimpleNamespace(restore=lambda: None)
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # 3.6's fails on NumPy 2.4
