"""The interpreter's operations on the simulated GPU. Each access of memory is checked first."""

import dataclasses
from typing import Any

import numpy
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from opkiln.backends.triton.child import corrections
from opkiln.workbench.user_code.gpu.triton import libdevice
from opkiln.workbench.user_code.gpu.triton.accesses import Accesses, kernel_line


class CheckedBuilder(corrections.Builder):
    accesses: Accesses

    @classmethod
    def take_over(cls, builder: Any, accesses: Accesses) -> None:
        builder.__class__, builder.accesses = cls, accesses
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def create_masked_load(
        self, pointers: Any, mask: Any, other: Any, *rest: Any, **named: Any
    ) -> Any:
        is_volatile = named.get("is_volatile", rest[-1] if rest else False)
        self.accesses.load(*_used(pointers, mask), is_volatile)
        if other is None:  # A GPU promises nothing for these lanes, but gives 0.
            dtype = pointers.get_element_ty()
            other = TensorHandle(
                numpy.zeros(pointers.data.shape, interpreter._get_np_dtype(dtype)), dtype
            )
        return super().create_masked_load(pointers, mask, other, *rest, **named)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        values = numpy.broadcast_to(value.data, pointers.data.shape)[_lanes(pointers, mask)]
        self.accesses.store(*_used(pointers, mask), values)
        return super().create_masked_store(pointers, value, mask, *rest)

    def create_atomic_cas(
        self, pointers: Any, expected: Any, value: Any, order: Any, scope: Any
    ) -> Any:
        self.accesses.atomic(*_used(pointers, True), order.name)
        return super().create_atomic_cas(pointers, expected, value, order, scope)

    def create_atomic_rmw(
        self, operation: Any, pointers: Any, value: Any, mask: Any, order: Any, scope: Any
    ) -> Any:
        self.accesses.atomic(*_used(pointers, mask), order.name)
        return super().create_atomic_rmw(operation, pointers, value, mask, order, scope)

    def create_dot(self, a: Any, b: Any, sums: Any, precision: Any, imprecise: Any) -> Any:
        gpu = self.accesses.gpu
        if counts := self.accesses.counts:
            counts.product(a.data.size * b.data.shape[-1], a.dtype.scalar.primitive_bitwidth)
        if a.dtype.scalar == tl.float32 and precision.name == "TF32" and gpu.card.arch >= 80:
            gpu.tf32_lines.add(kernel_line())
        else:
            precision = type(precision).IEEE
        return super().create_dot(a, b, sums, precision, imprecise)

    def create_extern_elementwise(
        self, _: str, __: str, symbol: str, operands: list[Any], result: Any, ___: bool
    ) -> Any:
        dtype = interpreter._get_np_dtype(result.scalar)
        values = libdevice.call(symbol, [each.data for each in operands], dtype)
        if values is None:
            self.accesses.fail("unsupported", f"calls {symbol}, which the simulator does not model")
        return TensorHandle(values, result.scalar)

    def create_inline_asm(self, *_: Any) -> Any:
        self.accesses.fail(
            "unsupported", "reaches inline assembly, which the simulator runs only in CUDA C++"
        )


def _lanes(pointers: Any, mask: Any) -> Any:
    lanes = mask.data if isinstance(mask, TensorHandle) else mask
    return numpy.broadcast_to(numpy.asarray(lanes, bool), pointers.data.shape)


def _used(pointers: Any, mask: Any) -> tuple[Any, int]:
    """Return the addresses that are not masked, and the bytes at each."""
    itemsize = interpreter._get_np_dtype(pointers.get_element_ty()).itemsize
    return pointers.data[_lanes(pointers, mask)].view(numpy.int64), itemsize
