"""The variants of the activations and their gradients."""

from pathlib import Path

from opkiln.dispatch import register
from opkiln.ops.activation import OPERATORS
from opkiln.ops.common.pointwise_variants import formulas_in

for _op in OPERATORS:
    register(_op, **formulas_in(Path(__file__).with_name("activation"), _op.name.replace(".", "_")))
