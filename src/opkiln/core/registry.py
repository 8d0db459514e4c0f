"""The registry: (operator, backend, layout, dtype) to variants, best first."""

import functools
import importlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from opkiln.core.contract import Operator
from opkiln.core.dtypes import dtype_name, dtype_names
from opkiln.core.errors import NoKernelError, unknown_name
from opkiln.core.plan import Buffer, Work
from opkiln.core.tensors import TensorInfo


@dataclass(frozen=True)
class Target:
    """What a variant may know of the device it plans for."""

    backend: str
    arch: int = 0  # CUDA compute capability, such as 90
    processors: int = 1  # CUDA multiprocessors


@dataclass(frozen=True)
class Call:
    """A kind of call, checked and ready to plan."""

    target: Target
    inputs: tuple[TensorInfo, ...]  # an optional tensor that is absent is None, and keeps its slot
    outputs: tuple[TensorInfo, ...]
    scalars: tuple[Any, ...] = ()  # a zero of each run-time scalar's type
    options: tuple[Any, ...] = ()
    in_place: bool = False  # an output is one of the inputs
    # Values for the variant's `space`, from the tuner. Whatever is absent comes from a rule.
    tuned: Mapping[str, int] = field(default_factory=dict, hash=False)

    @property
    def tensors(self) -> tuple[TensorInfo, ...]:
        """The inputs and outputs, by slot."""
        return self.inputs + self.outputs

    def output(self, index: int = 0) -> Buffer:
        return Buffer(len(self.inputs) + index)

    def scratch(self, index: int = 0) -> Buffer:
        return Buffer(len(self.tensors) + index)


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
        """Why this variant cannot run the call; None if it can."""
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


_variants: dict[Operator, dict[str, tuple[Variant, ...]]] = {}
# For each backend, the modules that register variants for it and have not been imported yet.
_unread: dict[str, list[str]] = {}


def register(op: Operator, **by_backend: Iterable[Variant]) -> None:
    _variants.setdefault(op, {}).update({name: tuple(v) for name, v in by_backend.items()})


def register_named(name: str, **by_backend: Iterable[Variant]) -> None:
    """`register`, for the operator called `base` or `base.overload`."""
    (op,) = (each for each in _variants if each.name == name)
    register(op, **by_backend)


def register_later(backend: str, module: str) -> None:
    """Import `module`, which calls `register`, when the backend's variants are first asked for."""
    _unread.setdefault(backend, []).append(module)


def _read(*backends: str) -> None:
    for backend in backends or list(_unread):
        for module in _unread.get(backend, ()):
            importlib.import_module(module)
        _unread.pop(backend, None)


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


def unregister(op: Operator) -> None:
    del _variants[op]


def operators(base: str | None = None) -> list[Operator]:
    """Every operator, or the overloads of the one named `base`."""
    _read_packages()
    found = [op for op in _variants if base in (None, op.base)]
    if not found:
        raise unknown_name("operator", base, sorted(op.base for op in _variants))
    return found


def variants(op: Operator, backend: str) -> tuple[Variant, ...]:
    _read(backend)
    return _variants[op].get(backend, ())


def kernels(op: str | None = None) -> list[Kernel]:
    """The registry: every kernel, or those of the operator named `op`, best variant first."""
    _read()
    records = (
        Kernel(each.base, backend, variant.name, variant.layout, variant.dtypes or each.dtypes)
        for each in operators(op)
        for backend, listed in _variants[each].items()
        for variant in listed
    )
    return list(dict.fromkeys(records))


def preferably(variant: str | None) -> str | None:
    """Ask for a variant where it exists and applies, and for the default elsewhere."""
    return None if variant is None else variant.rstrip("?") + "?"


def candidates(op: Operator, backend: str, name: str | None) -> tuple[Variant, ...]:
    """The variants that a request may resolve to. Raises for a name that does not exist."""
    listed = variants(op, backend)
    if not listed:
        _read()
        have = ", ".join(_variants[op])
        raise NoKernelError(f"{op.base}: no kernel for backend {backend!r}; it has {have}")
    if name is None or (isinstance(name, str) and name.endswith("?")):
        return listed
    named = tuple(variant for variant in listed if variant.name == name)
    if not named:
        raise unknown_name(f"{backend} variant", name, (v.name for v in listed), op.base)
    return named


def select(op: Operator, call: Call, name: str | None) -> Variant:
    """The variant called `name`, or else the first that can run the call and suits it."""
    listed = candidates(op, call.target.backend, name)
    able = [variant for variant in listed if variant.lack(call) is None]
    if not able:
        first = call.inputs[0]
        lacks = {variant.name: variant.lack(call) for variant in listed}  # its most general entry's
        reasons = "; ".join(f"{name!r} needs {lack}" for name, lack in lacks.items())
        others = {v.name: v for v in variants(op, call.target.backend) if v.lack(call) is None}
        raise NoKernelError(
            f"{op.base}: cannot run {dtype_name(first.dtype)} of shape {first.shape} on backend "
            f"{call.target.backend!r}: {reasons}" + (f"; use {', '.join(others)}" if others else "")
        )
    asked = [variant for variant in able if name and variant.name == name.rstrip("?")]
    suited = [variant for variant in able if variant.suits is None or variant.suits(call)]
    return (asked or suited or able)[0]
