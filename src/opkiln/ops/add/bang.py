"""The BANG C variants of add."""

from pathlib import Path

from opkiln.backends.bang.pointwise import elementwise
from opkiln.core.registry import register_named

_FILE = Path(__file__).with_name("add.mlu")

register_named("add", bang=[elementwise(_FILE, "Add")])
register_named("add.number", bang=[elementwise(_FILE, "AddNumber")])
