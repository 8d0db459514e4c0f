"""The BANG C variants of swiglu and geglu."""

from pathlib import Path

from opkiln.backends.bang.pointwise import elementwise, over
from opkiln.core.registry import register_named
from opkiln.ops.glu import halves_loop

_FILE = Path(__file__).with_name("glu.mlu")

for _op in ("swiglu", "swiglu_grad", "geglu", "geglu_grad"):
    _functor = _op.title().replace("_", "")
    register_named(_op, bang=[over(halves_loop(_functor), _FILE)])
    register_named(f"{_op}.pair", bang=[elementwise(_FILE, _functor)])
