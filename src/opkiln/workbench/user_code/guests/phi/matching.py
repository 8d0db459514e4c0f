"""Decide which of a contract's arguments goes to each parameter of a kernel and of its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.workbench.user_code.guests.phi.kernels import Kernel

# The types of a schema that may go to each kind of parameter.
_ACCEPTS = {
    "Tensor": ("Tensor",),
    "Tensor?": ("Tensor", "Tensor?"),
    "Tensor[]": ("Tensor[]",),
    "Tensor[]?": ("Tensor[]",),
    "int": ("int", "Scalar"),
    "float": ("float", "Scalar", "int"),
    "Scalar": ("Scalar", "float", "int"),
    "int[]": ("int[]", "int"),
}
# What a kernel gets for an attribute that the contract lacks. Both are Paddle's usual defaults.
_DEFAULTS = {"bool": False, "ScalarType": ""}


class Parameter(NamedTuple):
    name: str
    kind: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}".strip()


class Prototype(NamedTuple):
    name: str
    inputs: list[Parameter]
    attributes: list[Parameter]
    outputs: list[Parameter]

    @staticmethod
    def of(kernel: Kernel, names: Sequence[str]) -> "Prototype":
        groups = kernel.kinds
        remaining = iter(names if len(names) == sum(map(len, groups)) else ())
        named = ([Parameter(next(remaining, ""), kind) for kind in group] for group in groups)
        return Prototype(kernel.name, *named)

    def __str__(self) -> str:
        taken = ", ".join(map(str, self.inputs + self.attributes))
        return f"{self.name}({taken}) -> ({', '.join(map(str, self.outputs))})"


class Origin(NamedTuple):
    """Where a parameter's value comes from."""

    group: str  # "argument", "result", "gradient" (of a result), or "default"
    at: Any  # a position in the schema's arguments or results, or else the default itself


ABSENT = Origin("default", None)


@dataclass(frozen=True)
class Match:
    inputs: list[Origin]
    attributes: list[Origin]
    outputs: list[Origin]  # A gradient kernel's outputs belong to arguments.
    assumed: list[str]  # the attributes that the contract lacks


def match_forward(op: Operator, kernel: Prototype) -> Match:
    signature = op.signature
    tensors = list(enumerate(signature.types[: signature.num_tensors]))
    inputs = []
    for parameter in kernel.inputs:
        if tensors and tensors[0][1] in _ACCEPTS.get(parameter.kind, ()):
            inputs.append(Origin("argument", tensors.pop(0)[0]))
        elif parameter.kind.endswith("?"):
            inputs.append(ABSENT)
        else:
            raise _differs(op, kernel, f"the contract has nothing for {parameter}")
    attributes, assumed = _attributes(op, kernel)
    used = {origin.at for origin in inputs + attributes if origin.group == "argument"}
    if unused := [name for at, name in enumerate(signature.names) if at not in used]:
        raise _differs(op, kernel, f"the kernel does not take {', '.join(unused)}")
    if tuple(parameter.kind for parameter in kernel.outputs) != signature.returns:
        raise _differs(op, kernel, "the results differ")
    outputs = [Origin("result", at) for at in range(len(kernel.outputs))]
    return Match(inputs, attributes, outputs, assumed)


def match_gradient(op: Operator, kernel: Prototype, forward: Prototype, match: Match) -> Match:
    """Go by the forward kernel's names: `x_grad` and `dx` are both the gradient of its `x`."""
    arguments = [(p.name, origin) for p, origin in zip(forward.inputs, match.inputs, strict=True)]
    results = {"out": 0, **{each.name: at for at, each in enumerate(forward.outputs)}}
    named = {name: Origin("result", at) for name, at in results.items()}
    for name, at in results.items():
        named |= dict.fromkeys(_gradient_names(name), Origin("gradient", at))
    inputs = _by_name_or_order(kernel.inputs, named | dict(arguments), arguments)
    of_arguments = {each: origin for name, origin in arguments for each in _gradient_names(name)}
    outputs = _by_name_or_order(kernel.outputs, of_arguments, arguments)
    if len(inputs) < len(kernel.inputs) or len(outputs) < len(kernel.outputs):
        raise _differs(op, kernel, "it has more tensors than the forward kernel explains")
    if not any(origin.group == "gradient" for origin in inputs):
        raise _differs(op, kernel, "no input is named as a result's gradient, such as out_grad")
    return Match(inputs, _attributes(op, kernel)[0], outputs, [])


def _gradient_names(name: str) -> tuple[str, ...]:
    return f"{name}_grad", f"d{name}", f"d_{name}", f"grad_{name}"


def _by_name_or_order(
    parameters: Sequence[Parameter], named: dict[str, Origin], rest: Sequence[tuple[str, Origin]]
) -> list[Origin]:
    claimed = [named[each.name] for each in parameters if each.name in named]
    others = (origin for _, origin in rest if origin not in claimed)
    found = (named.get(each.name) or next(others, None) for each in parameters)
    return [origin for origin in found if origin]


def _attributes(op: Operator, kernel: Prototype) -> tuple[list[Origin], list[str]]:
    """Match attributes by name, and then in order among those whose types fit."""
    signature, origins, assumed = op.signature, [], []
    free = list(range(signature.num_tensors, len(signature.names)))
    own_names = {parameter.name for parameter in kernel.attributes}
    for parameter in kernel.attributes:
        accepted = _ACCEPTS.get(parameter.kind, (parameter.kind,))
        fitting = [at for at in free if _plain(signature.types[at]) in accepted]
        same_name = [at for at in fitting if signature.names[at] == parameter.name]
        if chosen := same_name or [at for at in fitting if signature.names[at] not in own_names]:
            free.remove(chosen[0])
            origins.append(Origin("argument", chosen[0]))
        elif parameter.kind in _DEFAULTS:
            origins.append(Origin("default", _DEFAULTS[parameter.kind]))
            assumed.append(
                f"{parameter}, so it was {'false' if parameter.kind == 'bool' else 'undefined'}"
            )
        else:
            raise _differs(op, kernel, f"the contract has nothing for {parameter}")
    return origins, assumed


def _plain(kind: str) -> str:
    return kind.removesuffix("?").replace("SymInt", "int")


def _differs(op: Operator, kernel: Prototype, reason: str) -> OpkilnError:
    return OpkilnError(
        f"the kernel's arguments differ from the contract's: {reason}\n"
        f"  kernel:   {kernel}\n"
        f"  contract: {op.base}{op.schema}\n"
        "Change the kernel, or register it under another name and describe that in a contract.py."
    )
