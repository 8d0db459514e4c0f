"""Build the struct in scan.h. The gradient is the scan from the other end."""

from opkiln.backends.indexing import Index, Space
from opkiln.backends.rows import Rows
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Struct, instance


def encode(call: Call, rows: Rows, index: Index, space: Space | None = None) -> tuple[str, Struct]:
    space_type, argument = rows.encode(index, space)
    y, x = (cpp_type(info.dtype) for info in rows.tensors)
    return instance("Scan", call.op.is_gradient, y, x, space_type), argument
