"""A call's way in: autograd, torch.library and the plan cache, written once for all operators."""

from collections.abc import Iterable

from opkiln.backends.cpu import with_tunable_threads
from opkiln.core import registry
from opkiln.core.contract import Operator
from opkiln.dispatch.library import define
from opkiln.dispatch.routes import call

__all__ = ["call", "declare"]


def declare(op: Operator, **by_backend: Iterable[registry.Variant]) -> Operator:
    """Enter an operator and its variants, best first, in the registry and in `torch.ops.opkiln`."""
    if "cpu" in by_backend:
        by_backend["cpu"] = map(with_tunable_threads, by_backend["cpu"])
    registry.register(op, **by_backend)
    define(op)
    return op
