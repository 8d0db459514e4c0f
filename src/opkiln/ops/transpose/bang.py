"""The BANG C variant of transpose: the pointwise loop, whose tiles turn round in NRAM."""

from opkiln.backends.bang.pointwise import over
from opkiln.core.registry import register_named
from opkiln.ops.transpose import loop_of

register_named("transpose", bang=[over(loop_of, bits=True)])
