"""The Triton variants of swiglu and geglu."""

from opkiln.backends.triton.pointwise import elementwise, over
from opkiln.backends.triton.steps import functions_beside
from opkiln.core.registry import register_named
from opkiln.ops.glu import halves_loop

for _op in ("swiglu", "swiglu_grad", "geglu", "geglu_grad"):
    _formula = functions_beside(__file__)(_op)
    register_named(_op, triton=over(halves_loop(_op), _formula))
    register_named(f"{_op}.pair", triton=elementwise(_formula))
