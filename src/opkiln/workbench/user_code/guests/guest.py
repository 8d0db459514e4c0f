"""Describe a user's function, and map its parameters to an operator's arguments."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln.core.contract import Operator
from opkiln.core.errors import NoKernelError, OpkilnError
from opkiln.core.signature import Arguments, as_tuple
from opkiln.dispatch.direct import allocate, infos
from opkiln.dispatch.planning import describe
from opkiln.sim.report import KernelFault
from opkiln.sim.staging import Program
from opkiln.workbench.verify import oracle

_SIZE_NAME = re.compile(r"(?i)[nmk]|size|len(gth)?|count|numel|(n|num)_?\w+|rows|col(umn)?s")


@dataclass(frozen=True)
class Guest:
    name: str
    language: str
    # This takes the operator's arguments, and raises NoKernelError for a call that it cannot serve.
    function: Callable[..., Any]
    dtypes: tuple[torch.dtype, ...]
    simulated: bool = False
    has_gradient: bool = False
    program: Program | None = None
    lines: int | None = None
    small_integers: bool = False  # It sums integers in their own dtype, so large ones overflow.
    # These say what a check of it assumes or leaves out.
    notes: list[str] = field(default_factory=list, compare=False)
    # This is Paddle's own kernel. Where that misses the accuracy rule, the guest may do the same.
    standard: Callable[..., Any] | None = None
    sibling: "Callable[[], Guest] | None" = None  # It builds more of the same code, to be checked.


class GuestParameter(NamedTuple):
    """A parameter of the user's function."""

    name: str
    kind: str  # "t"ensor, "i"nteger, "f"loat, or "" where that is not known
    has_default: bool = False


def adapted(
    op: Operator,
    function: Callable[..., Any],
    parameters: Sequence[GuestParameter],
    shown: str,
    usual: Arguments,
) -> Callable[..., Any]:
    """Wrap a user's function so that it takes the operator's arguments.

    `usual` holds the arguments of a workload. Where the function has no parameter for an argument,
    it is taken to assume that value, and calls with another are skipped.
    """
    tensors, scalars, _ = op.signature.split(usual)
    inputs = [at for at, x in enumerate(tensors) if x is not None]
    names = op.signature.names[op.signature.num_tensors :]
    roles = _roles(parameters, len(inputs), names, len(scalars))
    if roles is None or roles.count("size") not in (0, 1, tensors[0].dim()):
        raise OpkilnError(_conventions(op, shown, inputs, names[: len(scalars)]))

    def call(*arguments: Any) -> Any:
        given, *rest = op.signature.split(arguments)
        attributes = dict(zip(names, (*rest[0], *rest[1]), strict=True))
        outputs = describe(op, infos(given), *rest)
        _refuse_unusual(op, arguments, usual, roles)
        results = [allocate(info, given[0].device) for info in outputs] if "out" in roles else []
        sizes = given[0].shape if roles.count("size") > 1 else [given[0].numel()]
        queues = {"in": (given[at] for at in inputs), "out": iter(results), "size": iter(sizes)}
        values = [next(queues[role]) if role in queues else attributes[role] for role in roles]
        try:
            returned = function(*values)
        except OpkilnError as error:
            raise KernelFault(str(error)) from error
        except Exception as error:
            raise KernelFault(f"{type(error).__name__}: {error}") from error
        return op.signature.result(results or as_tuple(returned))

    return call


def _roles(
    parameters: Sequence[GuestParameter], inputs: int, attributes: Sequence[str], scalars: int
) -> list[str] | None:
    """Give each parameter a role: "in", "out", "size" or the name of an argument in the schema.

    Return None if the parameters fit no convention.
    """
    if len(parameters) < inputs or any(
        parameter.kind not in ("t", "") for parameter in parameters[:inputs]
    ):
        return None
    roles = ["in"] * inputs
    unnamed = [a for a in attributes[:scalars] if a not in (s.name for s in parameters)]
    for parameter in parameters[inputs:]:
        is_size = parameter.kind == "i" or (
            not parameter.kind and _SIZE_NAME.fullmatch(parameter.name)
        )
        if parameter.name in attributes:
            roles.append(parameter.name)
        elif parameter.has_default and parameter.name != "out":
            break
        elif is_size:
            roles.append("size")
        elif parameter.kind == "t" or (
            not parameter.kind and "out" not in roles and (not unnamed or "out" in parameter.name)
        ):
            roles.append("out")
        elif unnamed:
            roles.append(unnamed.pop(0))
        else:
            return None
    return roles if roles.count("out") <= 1 else None


def _conventions(op: Operator, shown: str, inputs: Sequence[int], scalars: Sequence[str]) -> str:
    names = ", ".join(op.signature.tensor_name(at) for at in inputs)
    numbers = "".join(f", {name}" for name in scalars)
    forms = [
        f"({names}{numbers}) -> result",
        f"({names}, out{numbers})",
        f"({names}, out{numbers}, n)",
    ]
    return (
        f"{shown} fits no convention for {op.base}. These do:\n"
        + "".join(f"  f{form}\n" for form in forms)
        + "n is the first input's number of elements, or else there is one size for each of its "
        "dimensions. The operator's other arguments may follow, under their own names."
    )


def _refuse_unusual(op: Operator, arguments: Arguments, usual: Arguments, roles: list[str]) -> None:
    """Skip a call with strides, broadcasting or options that the function cannot be told of."""
    tensors, model = oracle.tensors_of(op, arguments), oracle.tensors_of(op, usual)
    if not all(x.numel() and x.is_contiguous() and x.data_ptr() % 16 == 0 for x in tensors):
        raise NoKernelError(
            "your function gets only tensors that are contiguous, aligned and not empty"
        )

    def same_shapes(group: list[Tensor]) -> list[bool]:
        return [x.shape == group[0].shape for x in group]

    is_alike = len(tensors) == len(model) and (
        all(same_shapes(tensors)) or not all(same_shapes(model))
    )
    ranks = [x.dim() for x in tensors] == [x.dim() for x in model]
    if not is_alike or (
        not ranks and (roles.count("size") > 1 or not op.in_place or op.signature.num_options)
    ):
        raise NoKernelError(
            "your function gets only the ranks of the first workload, and no broadcast"
        )
    start = op.signature.num_tensors
    for name, value, assumed in zip(
        op.signature.names[start:], arguments[start:], usual[start:], strict=True
    ):
        if name not in roles and value != assumed:
            raise NoKernelError(
                f"your function has no parameter {name}, so it is taken to be {assumed}"
            )
