"""The variants of add."""

from pathlib import Path
from typing import Any

import torch

from opkiln.backends.bang import pointwise as bang
from opkiln.backends.pointwise import Loop, operands
from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import Fixed, TritonSteps, functions_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Scalar, instance, struct
from opkiln.dispatch import register
from opkiln.ops.add import ADD, ADD_NUMBER
from opkiln.ops.common.pointwise_variants import cpp_variants, elementwise

_FUNCTORS, _BANG = map(Path(__file__).with_name, ("add.h", "add.mlu"))
_formula = functions_beside(__file__)


def _number_loop(call: Call) -> Loop:
    (result,) = call.outputs
    dtype = result.dtype
    if dtype.is_floating_point or dtype.is_complex:
        number, code = cpp_type(widened(dtype)), "d" if dtype.to_real().itemsize == 8 else "f"
    else:
        number, code = "i64", "q"
    parts = [Scalar(0, code, imaginary) for imaginary in (False, True)[: 1 + dtype.is_complex]]
    functor = instance("AddNumber", cpp_type(dtype), number)
    return Loop(_FUNCTORS, functor, result.shape, operands(call), struct(*parts))


def _in_triton(steps: TritonSteps) -> None:
    call = steps.call
    shape, dtype = call.outputs[0].shape, call.outputs[0].dtype
    views = [pointwise.in_parts(view) for view in operands(call, shape)]
    real = dtype.to_real()
    code = ("d" if real.itemsize == 8 else "f") if real.is_floating_point else "q"
    numbers = [Scalar(0, code, part) for part in (False, True)[: views[0].channels]]
    rest: tuple[Any, ...] = (*numbers, real) if call.op is ADD_NUMBER else (real,)
    name = "either" if dtype == torch.bool else call.op.name.replace(".", "_")
    if dtype.is_complex:
        name, rest = f"{name}_parts", (*rest, *(Fixed(view.channels) for view in views[1:]))
    pointwise.launch(steps, _formula(name), shape, views, rest)


_TRITON = pointwise.variants(_in_triton)
register(ADD, **elementwise((_FUNCTORS, "Add"), bang=(_BANG, "Add")), triton=_TRITON)
register(
    ADD_NUMBER,
    **cpp_variants(_number_loop),
    triton=_TRITON,
    bang=[bang.elementwise(_BANG, "AddNumber")],
)
