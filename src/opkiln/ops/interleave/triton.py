"""The Triton variant of interleave."""

from opkiln.backends.triton.pointwise import over
from opkiln.backends.triton.steps import functions_beside
from opkiln.core.registry import register_named
from opkiln.ops.interleave import loop_of

register_named("interleave", triton=over(loop_of, functions_beside(__file__)("interleave"), True))
