"""Builds the struct in scan.h."""

from opkiln.backends.indexing import Index, Space
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Struct, instance
from opkiln.ops.rows import Rows


def encode(
    rows: Rows, backwards: bool, index: Index, space: Space | None = None
) -> tuple[str, Struct]:
    space_type, argument = rows.encode(index, space)
    y, x = (cpp_type(info.dtype) for info in rows.tensors)
    return instance("Scan", backwards, y, x, space_type), argument
