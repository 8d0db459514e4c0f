"""The registry: (operator, backend, layout, dtype) to variants, best first."""

import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch

from opkiln.core import renamed
from opkiln.core.call import Call
from opkiln.core.contract import Operator
from opkiln.core.dtypes import dtype_name, dtype_names
from opkiln.core.errors import NoKernelError, unknown_name
from opkiln.core.plan import Work


@dataclass(frozen=True)
class Variant:
    """One way to run an operator on one backend."""

    name: str
    plan: Callable[[Call], Work]
    needs: Callable[[Call], str | None] | None = None  # what a call lacks, or None if it can run
    suits: Callable[[Call], bool] | None = None  # whether it is a good default for the call
    layout: str = "strided"
    dtypes: tuple[torch.dtype, ...] | None = None  # None: all of the operator's
    min_arch: int = 0
    max_arch: int | None = None  # for instructions that later cards dropped
    # What a tuner may try: each parameter's values. `needs` refuses those that cannot work.
    space: Mapping[str, tuple[int, ...]] = field(default_factory=dict, hash=False)

    def lack(self, call: Call) -> str | None:
        """Say what this variant needs and the call lacks, or None if it can run the call."""
        first = call.inputs[0]
        if self.dtypes is not None and first.dtype not in self.dtypes:
            return f"one of {dtype_names(self.dtypes)}"
        if not all(info is None or info.has_layout(self.layout) for info in call.tensors):
            return f"{self.layout} tensors"
        if call.target.arch < self.min_arch:
            return f"sm_{self.min_arch} or later (this device is sm_{call.target.arch})"
        if self.max_arch and call.target.arch > self.max_arch:
            return f"sm_{self.max_arch} or earlier (this device is sm_{call.target.arch})"
        return self.needs(call) if self.needs else None


@dataclass(frozen=True)
class Kernel:
    """A record of the registry, as `opkiln.kernels` returns it."""

    op: str
    backend: str
    variant: str
    layout: str
    dtypes: tuple[torch.dtype, ...]


BACKENDS = ("cuda", "cpu", "triton", "bang")
_variants: dict[Operator, dict[str, tuple[Variant, ...]]] = {}
_packages: dict[Operator, str] = {}


def add(op: Operator, package: str | None, **by_backend: Iterable[Variant]) -> None:
    """Enter an operator or more of its variants. See `dispatch.declare` for `package`."""
    _variants.setdefault(op, {}).update({name: tuple(v) for name, v in by_backend.items()})
    if package:
        _packages[op] = package


@functools.cache
def _import_variants(package: str, backend: str) -> None:
    for module in (f"{package}.{backend}", f"{package}.variants"):
        if importlib.util.find_spec(module):
            importlib.import_module(module)


@functools.cache
def _read_packages() -> None:
    """Import the installed packages that declare operators of their own."""
    from importlib.metadata import entry_points

    for entry in entry_points(group="opkiln.operators"):
        try:
            entry.load()
        except Exception as error:
            warnings.warn(
                f"opkiln cannot load the operators of {entry.value}: {error!r}", stacklevel=2
            )


def operators(base: str | None = None) -> list[Operator]:
    """List every public operator, or the overloads of the one named `base`."""
    _read_packages()
    public = [op for op in _variants if not op.is_private]
    found = [op for op in public if base in (None, op.base)]
    if not found:
        raise unknown_name("operator", base, sorted(op.base for op in public))
    return found


def variants(op: Operator, backend: str) -> tuple[Variant, ...]:
    if op in _packages:
        _import_variants(_packages[op], backend)
    return _variants[op].get(backend, ())


def kernels(op: str | None = None) -> list[Kernel]:
    """List the registry: every kernel, or those of the operator named `op`, best variant first."""
    records = (
        Kernel(each.base, backend, variant.name, variant.layout, variant.dtypes or each.dtypes)
        for each in operators(op)
        for backend in BACKENDS
        for variant in variants(each, backend)
    )
    return list(dict.fromkeys(records))


def preferably(variant: str | None) -> str | None:
    """Ask for a variant where it exists and applies, and for the default elsewhere."""
    return None if variant is None else variant.rstrip("?") + "?"


def candidates(op: Operator, backend: str, name: str | None) -> tuple[Variant, ...]:
    """Return the variants that a request may resolve to, or raise if its name is unknown."""
    listed = variants(op, backend)
    if not listed:
        have = ", ".join(each for each in BACKENDS if variants(op, each))
        raise NoKernelError(f"{op.base}: no kernel for backend {backend!r}; it has {have}")
    if name is None or (isinstance(name, str) and name.endswith("?")):
        return listed
    named = tuple(v for v in listed if v.name == renamed.variant(op.name, backend, name))
    if not named:
        raise unknown_name(f"{backend} variant", name, (v.name for v in listed), op.base)
    return named


def select(op: Operator, call: Call, name: str | None) -> Variant:
    """Pick the variant called `name`, or else the first that can run the call and suits it."""
    listed = candidates(op, call.target.backend, name)
    wanted = name and renamed.variant(op.name, call.target.backend, name.rstrip("?"))
    # Each question costs time, and narrows the plan's class of sizes. So they are asked lazily.
    asked = (each for each in listed if each.name == wanted and each.lack(call) is None)
    suited = (
        each for each in listed if each.lack(call) is None and (not each.suits or each.suits(call))
    )
    able = (each for each in listed if each.lack(call) is None)
    chosen = next(itertools.chain(asked, suited, able), None)
    if chosen is None:
        first = call.inputs[0]
        # Where entries share a name, the last is the most general, so its reason is the one kept.
        lacks = {variant.name: variant.lack(call) for variant in listed}
        reasons = "; ".join(f"{name!r} needs {lack}" for name, lack in lacks.items())
        others = {v.name: v for v in variants(op, call.target.backend) if v.lack(call) is None}
        raise NoKernelError(
            f"{op.base}: cannot run {dtype_name(first.dtype)} of shape {first.shape} on backend "
            f"{call.target.backend!r}: {reasons}" + (f"; use {', '.join(others)}" if others else "")
        )
    return chosen
