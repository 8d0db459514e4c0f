"""An operator's parameters, read from its `torch.library` schema.

Parameters stand in three groups, in this order: tensors; run-time scalars (`Scalar`), whose values
a plan does not depend on; and options, whose values it does. Any other schema is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opkiln.core import torch_private
from opkiln.core.errors import OpkilnError

Arguments = tuple[Any, ...]
_GROUPS = ("tensors", "Scalars", "other arguments")


@dataclass(frozen=True)
class Signature:
    types: tuple[str, ...]  # as a schema spells them, such as "Tensor?" or "int[]"
    names: tuple[str, ...]
    defaults: Arguments  # of the last parameters
    returns: tuple[str, ...]  # the type of each result
    num_tensors: int
    num_scalars: int
    has_lists: bool

    @staticmethod
    def parse(schema: str) -> "Signature":
        try:
            parsed: Any = torch_private.parse_schema(f"operator{schema}")
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[0].rstrip(":")
            raise OpkilnError(f"PyTorch cannot read the schema {schema!r}: {reason}") from None
        types = tuple(argument.real_type.str() for argument in parsed.arguments)
        returns = tuple(result.real_type.str() for result in parsed.returns)
        if problem := _problem(parsed, types, returns):
            raise OpkilnError(f"opkiln cannot use the schema {schema!r}: {problem}")
        names = tuple(argument.name for argument in parsed.arguments)
        defaults = tuple(a.default_value for a in parsed.arguments if a.has_default_value())
        groups = list(map(_group, types))
        tensors, scalars = groups.count(0), groups.count(1)
        has_lists = any("[" in kind for kind in types)
        return Signature(types, names, defaults, returns, tensors, scalars, has_lists)

    @property
    def num_options(self) -> int:
        return len(self.types) - self.num_tensors - self.num_scalars

    @property
    def takes_list(self) -> bool:
        """Whether the last tensor parameter is a `Tensor[]`."""
        return self.types[self.num_tensors - 1] == "Tensor[]"

    @property
    def tensor_names(self) -> tuple[str, ...]:
        return self.names[: self.num_tensors]

    @property
    def scalar_names(self) -> tuple[str, ...]:
        return self.names[self.num_tensors : self.num_tensors + self.num_scalars]

    @property
    def option_names(self) -> tuple[str, ...]:
        return self.names[self.num_tensors + self.num_scalars :]

    def tensor_name(self, position: int) -> str:
        """Name a tensor by its place among the flattened tensors; those of a list share a name."""
        return self.names[min(position, self.num_tensors - 1)]

    def split(self, arguments: Sequence[Any]) -> tuple[Arguments, Arguments, Arguments]:
        """Turn arguments in schema order into (tensors, scalars, options), flat and hashable."""
        if missing := len(self.types) - len(arguments):  # PyTorch drops trailing default values
            arguments = (*arguments, *self.defaults[-missing:])
        first_option = self.num_tensors + self.num_scalars
        tensors = tuple(arguments[: self.num_tensors])
        scalars = tuple(arguments[self.num_tensors : first_option])
        if not self.has_lists:
            return tensors, scalars, tuple(arguments[first_option:])
        if self.takes_list:
            tensors = (*tensors[:-1], *tensors[-1])
        options = [tuple(v) if isinstance(v, list) else v for v in arguments[first_option:]]
        return tensors, scalars, tuple(options)

    def join(self, tensors: Arguments, scalars: Arguments, options: Arguments) -> Arguments:
        """Undo `split`."""
        if self.takes_list:
            last = self.num_tensors - 1
            tensors = (*tensors[:last], list(tensors[last:]))
        return (*tensors, *scalars, *options)

    def result(self, outputs: Sequence[Any]) -> Any:
        """Give the outputs the form that the schema returns: a tensor, a list or a tuple."""
        if self.returns == ("Tensor",):
            return outputs[0]
        return list(outputs) if self.returns == ("Tensor[]",) else tuple(outputs)


def as_tuple(result: Any) -> tuple[Any, ...]:
    """Return an operator's result, whichever form it has, as a tuple."""
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)


def _group(kind: str) -> int:
    """Return a type's place in `_GROUPS`."""
    return 0 if "Tensor" in kind else 1 if kind == "Scalar" else 2


def _problem(parsed: Any, types: tuple[str, ...], returns: tuple[str, ...]) -> str | None:
    """Say what opkiln cannot represent in a schema, and how to write it instead."""
    if not types or _group(types[0]) != 0:
        return "its first argument must be a tensor"
    for at, (argument, kind) in enumerate(zip(parsed.arguments, types, strict=True)):
        name, before = argument.name, types[at - 1] if at else kind
        if argument.alias_info is not None:
            return f"{name} is written to or aliased; return a result, and let callers pass out="
        if argument.kwarg_only:
            return f"{name} is keyword-only; leave out the *"
        if name in ("backend", "variant"):
            return f"every operator already takes a keyword called {name}; choose another name"
        if _group(kind) < _group(before):
            return f"{name} is out of order; list {', then '.join(_GROUPS)}"
        if _group(kind) == 0 and kind not in ("Tensor", "Tensor?", "Tensor[]"):
            return f"{name} is a {kind}; a tensor argument is a Tensor, a Tensor? or a Tensor[]"
        if _group(kind) == 0 and at and before == "Tensor[]":
            return f"{name} follows a Tensor[], which must be the last of the tensors"
    if set(returns) != {"Tensor"} and returns != ("Tensor[]",):
        return "it must return one or more Tensors, or one Tensor[]"
    if any(result.alias_info is not None for result in parsed.returns):
        return "a result must be a new tensor, not a view"
    return None
