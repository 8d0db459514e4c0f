"""The Triton variants of the activations."""

from opkiln.backends.triton.pointwise import elementwise
from opkiln.backends.triton.steps import functions_beside
from opkiln.core.registry import register_named

for _name in ("relu", "leaky_relu", "sigmoid", "silu", "clip"):
    for _op in (_name, f"{_name}_grad"):
        register_named(_op, triton=elementwise(functions_beside(__file__)(_op)))
