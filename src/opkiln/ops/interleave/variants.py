"""The variants of interleave."""

from dataclasses import replace
from pathlib import Path

from opkiln.backends.bang import pointwise as bang
from opkiln.backends.pointwise import Loop, operands
from opkiln.backends.triton import pointwise as triton
from opkiln.backends.triton.steps import functions_beside
from opkiln.core.call import Call
from opkiln.dispatch import register
from opkiln.ops.common.pointwise_variants import cpp_variants
from opkiln.ops.interleave import INTERLEAVE


def _loop(call: Call) -> Loop:
    y, a, b = operands(call, bits=True)
    pairs = replace(y.stepping(-1, 2), channels=2, channel_stride=y.strides[-1])
    return Loop(Path(__file__).with_name("interleave.h"), "Interleave", a.info.shape, [pairs, a, b])


register(
    INTERLEAVE,
    **cpp_variants(_loop),
    triton=triton.over(_loop, functions_beside(__file__)("interleave"), bits=True),
    bang=[bang.over(_loop, Path(__file__).with_name("interleave.mlu"), bits=True)],
)
