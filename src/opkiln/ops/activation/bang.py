"""The BANG C variants of the activations."""

from pathlib import Path

from opkiln.backends.bang.pointwise import elementwise
from opkiln.core.registry import register_named

_FILE = Path(__file__).with_name("activation.mlu")

for _name in ("relu", "leaky_relu", "sigmoid", "silu", "clip"):
    for _op in (_name, f"{_name}_grad"):
        register_named(_op, bang=[elementwise(_FILE, _op.title().replace("_", ""))])
