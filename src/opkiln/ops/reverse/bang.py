"""The BANG C variant of reverse."""

from pathlib import Path

from opkiln.backends.bang.pointwise import over
from opkiln.core.registry import register_named
from opkiln.ops.reverse import loop_of

register_named("reverse", bang=[over(loop_of, Path(__file__).with_name("reverse.mlu"), True)])
