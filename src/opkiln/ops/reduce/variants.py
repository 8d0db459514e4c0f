"""The variants of amax's gradient, which is pointwise once the ties have been counted."""

from pathlib import Path

from opkiln.dispatch import register
from opkiln.ops.common.pointwise_variants import elementwise
from opkiln.ops.reduce import AMAX_GRAD

_beside = Path(__file__).with_name
register(
    AMAX_GRAD,
    **elementwise(
        (_beside("reduction.h"), "AmaxGrad"),
        (_beside("triton_kernels.py"), "amax_grad"),
        (_beside("reduce.mlu"), "AmaxGrad"),
    ),
)
