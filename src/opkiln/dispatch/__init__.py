"""A call's way in: autograd, torch.library and the plan cache, written once for all operators."""

from collections.abc import Iterable

from opkiln.backends.cpu import with_tunable_threads
from opkiln.core import registry
from opkiln.core.contract import Operator
from opkiln.dispatch.library import define
from opkiln.dispatch.routes import call

__all__ = ["call", "declare", "register"]


def declare(
    op: Operator, package: str | None = None, **by_backend: Iterable[registry.Variant]
) -> Operator:
    """Enter an operator in the registry and in `torch.ops.opkiln`, with any variants given here.

    If `package` names its folder, a backend's variants are looked for on first use, in the
    folder's `cuda`, `cpu`, `triton` or `bang` module and in its `variants` module. Those modules
    call `register`.
    """
    define(op)
    registry.add(op, package)
    register(op, **by_backend)
    return op


def register(*ops: Operator, **by_backend: Iterable[registry.Variant]) -> None:
    """Give the operators these variants, best first, for each backend named."""
    ladders = {backend: tuple(variants) for backend, variants in by_backend.items()}
    if "cpu" in ladders:
        ladders["cpu"] = tuple(map(with_tunable_threads, ladders["cpu"]))
    for op in ops:
        registry.add(op, None, **ladders)
