"""The BANG C variant of interleave."""

from pathlib import Path

from opkiln.backends.bang.pointwise import over
from opkiln.core.registry import register_named
from opkiln.ops.interleave import loop_of

register_named("interleave", bang=[over(loop_of, Path(__file__).with_name("interleave.mlu"), True)])
