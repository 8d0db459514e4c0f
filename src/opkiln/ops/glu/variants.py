"""The variants of swiglu and geglu, and of their gradients."""

from pathlib import Path

from opkiln.backends.bang import pointwise as bang
from opkiln.backends.pointwise import Loop, operands
from opkiln.backends.triton import pointwise as triton
from opkiln.backends.triton.steps import functions_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import instance
from opkiln.dispatch import register
from opkiln.ops.common.pointwise_variants import cpp_variants, formulas_in
from opkiln.ops.glu import OVER_HALVES, OVER_PAIRS

_STEM = Path(__file__).with_name("glu")


def _halves_loop(call: Call) -> Loop:
    """Each tensor of the full width becomes two operands."""
    x = call.tensor("x")
    half = x.shape[-1] // 2
    views = []
    for view in operands(call):
        views += [view, view.from_index(-1, half)] if view.info.shape == x.shape else [view]
    functor = instance(call.op.base.title().replace("_", ""), cpp_type(x.dtype))
    return Loop(_STEM.with_suffix(".h"), functor, (*x.shape[:-1], half), views)


for _op in OVER_HALVES:
    register(
        _op,
        **cpp_variants(_halves_loop),
        triton=triton.over(_halves_loop, functions_beside(__file__)(_op.base)),
        bang=[bang.over(_halves_loop, _STEM.with_suffix(".mlu"))],
    )
for _op in OVER_PAIRS:
    register(_op, **formulas_in(_STEM, _op.base))
