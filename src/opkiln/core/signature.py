"""An operator's parameters, read from its `torch.library` schema.

Parameters stand in three groups, in this order: tensors; run-time scalars (`Scalar`), whose values
a plan does not depend on; and options, whose values it does.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Signature:
    types: tuple[str, ...]
    names: tuple[str, ...]
    returns: str
    num_scalars: int
    num_options: int
    takes_list: bool  # the last tensor parameter is a `Tensor[]`

    @staticmethod
    def parse(schema: str) -> "Signature":
        parameters, _, returns = schema.partition(" -> ")
        types, names = zip(*re.findall(r"([\w\[\]?]+) (\w+)", parameters), strict=True)
        num_tensors = sum(kind.startswith("Tensor") for kind in types)
        num_scalars = types.count("Scalar")
        num_options = len(types) - num_tensors - num_scalars
        return Signature(types, names, returns, num_scalars, num_options, "Tensor[]" in types)

    @property
    def num_tensors(self) -> int:
        return len(self.types) - self.num_scalars - self.num_options

    def split(self, arguments: Sequence[Any]) -> tuple[Arguments, Arguments, Arguments]:
        """Schema order to (tensors, scalars, options), all flat and hashable."""
        first_option = self.num_tensors + self.num_scalars
        tensors = tuple(arguments[: self.num_tensors])
        if self.takes_list:
            tensors = (*tensors[:-1], *tensors[-1])
        options = [tuple(v) if isinstance(v, list) else v for v in arguments[first_option:]]
        return tensors, tuple(arguments[self.num_tensors : first_option]), tuple(options)

    def join(self, tensors: Arguments, scalars: Arguments, options: Arguments) -> Arguments:
        """The inverse of `split`."""
        if self.takes_list:
            last = self.num_tensors - 1
            tensors = (*tensors[:last], list(tensors[last:]))
        return (*tensors, *scalars, *options)

    def tensor_name(self, position: int) -> str:
        return self.names[min(position, self.num_tensors - 1)]

    def result(self, outputs: Sequence[Any]) -> Any:
        """The outputs in the form that the schema returns."""
        if self.returns == "Tensor":
            return outputs[0]
        return list(outputs) if self.returns == "Tensor[]" else tuple(outputs)


def as_tuple(result: Any) -> tuple[Any, ...]:
    """An operator's result, whichever form it has, as a tuple."""
    return tuple(result) if isinstance(result, (tuple, list)) else (result,)
