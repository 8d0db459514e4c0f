"""The BANG C variants of copy and reshape."""

from opkiln.backends.bang.pointwise import over
from opkiln.core.registry import register_named
from opkiln.ops.copy import copy_loop, reshape_loop

register_named("copy", bang=[over(copy_loop, bits=True)])
register_named("reshape", bang=[over(reshape_loop, bits=True)])
