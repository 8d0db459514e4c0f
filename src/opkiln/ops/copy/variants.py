"""The variants of copy and reshape."""

from dataclasses import replace

from opkiln.backends.pointwise import Loop, moving, operands
from opkiln.core.call import Call
from opkiln.core.tensors import dense
from opkiln.dispatch import register
from opkiln.ops.copy import COPY, RESHAPE
from opkiln.ops.transpose.variants import copy_variants


def _copy_loop(call: Call) -> Loop:
    return moving(call.tensor("x").shape, *operands(call, bits=True))


def _reshape_loop(call: Call) -> Loop:
    y, x = operands(call, bits=True)
    return moving(x.info.shape, replace(y, strides=dense(x.info.shape, x.info.dtype).strides), x)


register(COPY, **copy_variants(_copy_loop))
register(RESHAPE, **copy_variants(_reshape_loop))
