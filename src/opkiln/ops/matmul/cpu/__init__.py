"""The CPU variants of matmul and linear, best first."""

from opkiln.backends.indexing import INDEX64
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Work
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.product import SKINNY_ROWS, Product, few_rows

_source = sources_beside(__file__)


def _work(product: Product, name: str, *parameters: object) -> Work:
    kind, argument = product.encode(INDEX64)
    return Work((Launch(_source("packed.cpp", f"matmul_{name}", *parameters, kind), (argument,)),))


def _skinny(call: Call) -> Work:
    product = Product.of(call)
    return _work(product, "skinny", SKINNY_ROWS, product.b.is_k_major)


_VARIANTS = (
    Variant("skinny", _skinny, needs=few_rows),
    Variant("packed", lambda call: _work(Product.of(call), "packed")),
    Variant("naive", lambda call: _work(Product.of(call), "naive")),
)
register(MATMUL, LINEAR, cpu=_VARIANTS)
