"""The row toolkit: from an operator's rule to its variants on each backend.

backends/include/row_rule.h says what a rule is. In the module named after each backend,
`variants` makes an operator's ladder, and `add` puts a loop into any plan, in its best form.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch

from opkiln.backends.rows import Rows
from opkiln.core.builder import PlanBuilder
from opkiln.core.dtypes import cpp_type, widened
from opkiln.core.plan import Argument, instance

_Builder = TypeVar("_Builder", bound=PlanBuilder)


@dataclass(frozen=True)
class Rule:
    """`name` is in the folder's rules.h, and as needed in its triton_kernels.py and rules.mlu."""

    folder: Path
    name: str
    summarizes: bool = True
    maps: bool = True
    sums_columns: bool = False


@dataclass(frozen=True)
class RowLoop:
    """A rule, with all that it is applied to."""

    rule: Rule
    rows: Rows
    members: Mapping[str, Argument] = field(default_factory=dict)  # of the rule, in its order
    flags: Mapping[str, bool] = field(default_factory=dict)  # its template arguments after W
    column_sums: tuple[int, ...] = ()  # the slots of the dense outputs that they go to
    then: "RowLoop | None" = None  # a loop to run next
    more_registers: int = 0  # that a rule with column sums needs on CUDA, beyond the usual

    @property
    def wide(self) -> torch.dtype:
        """The dtype of the arithmetic, W."""
        return widened(self.rows.tensors[self.rows.group("inputs")[0]].dtype)

    @property
    def cpp(self) -> str:
        return instance(self.rule.name, cpp_type(self.wide), *self.flags.values())


# Gives the loop of a plan's call, and may reserve scratch for it.
Describe = Callable[[PlanBuilder], RowLoop]


def add_each(
    plan: _Builder,
    loop: RowLoop | None,
    first: Callable[[_Builder, RowLoop], None],
    later: Callable[[_Builder, RowLoop], None] | None = None,
) -> None:
    """Add a loop's steps by `first`, and those of the loops after it by `later` or `first`."""
    if loop is None:
        return
    if loop.rows.space.count:
        first(plan, loop)
    else:
        for slot in loop.column_sums:
            plan.zero(slot)
    add_each(plan, loop.then, later or first)
