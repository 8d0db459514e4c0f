"""What the workbench needs of a user's function, and how its parameters map to an operator's."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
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
    function: Callable[..., Any]  # of the operator's arguments; NoKernelError for those it lacks
    dtypes: tuple[torch.dtype, ...]
    simulated: bool = False
    has_gradient: bool = False
    program: Program | None = None
    lines: int | None = None
    small_integers: bool = False  # it sums integers in their own dtype


class Slot(NamedTuple):
    """A parameter of the user's function."""

    name: str
    kind: str  # "t"ensor, "i"nteger, "f"loat, or "" where that is not known
    has_default: bool = False


def adapted(
    op: Operator, function: Callable[..., Any], slots: Sequence[Slot], shown: str, usual: Arguments
) -> Callable[..., Any]:
    """`usual` are the arguments of a workload: what the function assumes for those it lacks."""
    tensors, scalars, _ = op.signature.split(usual)
    inputs = [at for at, x in enumerate(tensors) if x is not None]
    names = op.signature.names[op.signature.num_tensors :]
    roles = _roles(slots, len(inputs), names, len(scalars))
    if roles is None or roles.count("size") not in (0, 1, tensors[0].dim()):
        raise OpkilnError(_conventions(op, shown, inputs, names[: len(scalars)]))

    def call(*arguments: Any) -> Any:
        given, *rest = op.signature.split(arguments)
        attributes = dict(zip(names, (*rest[0], *rest[1]), strict=True))
        outputs = describe(op, infos(given), *rest)
        _refuse_unusual(op, arguments, usual, roles)
        results = [allocate(info, given[0].device) for info in outputs * ("out" in roles)]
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
    slots: Sequence[Slot], inputs: int, attributes: Sequence[str], scalars: int
) -> list[str] | None:
    """For each parameter: "in", "out", "size" or an attribute's name. None if they do not fit."""
    if len(slots) < inputs or any(slot.kind not in ("t", "") for slot in slots[:inputs]):
        return None
    roles, unnamed = (
        ["in"] * inputs,
        [a for a in attributes[:scalars] if a not in (s.name for s in slots)],
    )
    for slot in slots[inputs:]:
        is_size = slot.kind == "i" or (not slot.kind and _SIZE_NAME.fullmatch(slot.name))
        if slot.name in attributes:
            roles.append(slot.name)
        elif slot.has_default and slot.name != "out":
            break
        elif is_size:
            roles.append("size")
        elif slot.kind == "t" or (
            not slot.kind and "out" not in roles and (not unnamed or "out" in slot.name)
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
    """A plain kernel knows nothing of strides, broadcasting or options that it is not given."""
    tensors, model = oracle.tensors_of(op, arguments), oracle.tensors_of(op, usual)
    if not all(x.numel() and x.is_contiguous() and x.data_ptr() % 16 == 0 for x in tensors):
        raise NoKernelError(
            "your function gets only tensors that are contiguous, aligned and not empty"
        )

    def kinship(group: list[Tensor]) -> list[bool]:
        return [x.shape == group[0].shape for x in group]

    is_alike = len(tensors) == len(model) and (all(kinship(tensors)) or not all(kinship(model)))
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
