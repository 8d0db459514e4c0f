"""Builds the struct in rows.h."""

from opkiln.backends.indexing import Index, Space
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Struct, instance
from opkiln.ops.rows import Rows


def encode(rows: Rows, index: Index, space: Space | None = None) -> tuple[str, Struct]:
    space_type, argument = rows.encode(index, space)
    return instance(
        "Rows", cpp_type(rows.tensors[0].dtype), len(rows.tensors), space_type
    ), argument
