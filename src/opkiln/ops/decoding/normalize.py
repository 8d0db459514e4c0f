"""The launch of normalize.cu."""

from torch import Tensor

from opkiln.backends.cuda.limits import WARP
from opkiln.backends.indexing import ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Launch, constant
from opkiln.core.tensors import ALIGNMENT
from opkiln.ops.decoding.arguments import Arguments, Norm, in_vectors

_MOST_WARPS = 16


def normalize(x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    """Return `norm(x) + residual`. A row of x must be a whole number of vectors."""
    (rows, size), arguments, out = x.shape, Arguments(x.device), x.new_empty(x.shape)
    tensors = in_vectors(x), None if residual is None else in_vectors(residual), out
    given = (*map(arguments.pointer, tensors), arguments.norm(norm), constant("i", size))
    warps = min(ceil_div(size * x.itemsize, WARP * ALIGNMENT), _MOST_WARPS)
    source = sources_beside(__file__)("normalize.cu", "decode_normalize", cpp_type(x.dtype))
    arguments.launch(Launch(source, given, (rows, 1, 1), (warps * WARP, 1, 1), early=True))
    return out
