"""The launch of project.cu."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from opkiln.backends.cuda.limits import WARP
from opkiln.backends.indexing import ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import NULL, Launch, constant, struct
from opkiln.core.tensors import ALIGNMENT
from opkiln.ops.decoding.arguments import Arguments, Norm, has_whole_vectors, in_vectors
from opkiln.ops.decoding.normalize import normalize

ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh", "relu")  # This is the order in project.cu.
MOST_ROWS, MOST_LAYERS = 16, 3
_LINES, _STEP_BYTES, _STEPS = 16, 64, 8
# An SM's registers hold this many warps. Two blocks do better than one, since they load in turns.
_WARPS_OF_SM, _WARPS_OF_BLOCK = 16, 8
_MOST_STAGED_BYTES = 48 << 10


class Layer(NamedTuple):
    weight: Tensor  # This is (outputs, inputs), with any strides. It is read in place.
    bias: Tensor | None

    @property
    def layout(self) -> tuple[int, ...]:
        return len(self.weight), *self.weight.stride()


def can_project(rows: int, weight: Tensor) -> bool:
    return rows <= MOST_ROWS and has_whole_vectors(weight)


def _is_dense(weight: Tensor) -> bool:
    starts = weight.data_ptr(), weight.stride(0) * weight.itemsize
    return weight.stride(1) == 1 and not any(start % ALIGNMENT for start in starts)


def _shape(rows: int, line_bytes: int, tiles: int, processors: int) -> tuple[int, int]:
    """Return the blocks and the warps of each, such that all get about the same work."""
    shares = ceil_div(line_bytes, _STEPS * _STEP_BYTES)
    most = _WARPS_OF_BLOCK if tiles > processors else _WARPS_OF_SM
    warps = max(ceil_div(shares, ceil_div(shares, most)), ceil_div(rows * _LINES, WARP))
    residents = processors * (_WARPS_OF_SM // warps)
    return ceil_div(tiles, ceil_div(tiles, residents)), warps


def project(
    x: Tensor,
    norm: Norm,
    layers: Sequence[Layer],
    activation: str | None = None,
    is_gated: bool = False,
    residual: Tensor | None = None,
) -> list[Tensor]:
    """Return `activation(layer(norm(x))) + residual` for each of up to three layers.

    With `is_gated` there are two layers and one result, `activation(first) * second`. No kernel
    that may still be running may write the tensors of the layers or the norm.
    """
    (rows, depth), arguments = x.shape, Arguments(x.device)
    line_bytes = depth * x.itemsize
    # Shared memory holds the rows of x, and the norm's weight and bias.
    staged_bytes = (rows + sum(each is not None for each in norm[:2])) * (line_bytes + _STEP_BYTES)
    if norm.weight is not None and staged_bytes > _MOST_STAGED_BYTES:
        x, norm = normalize(x, norm), Norm()

    outs = [x.new_empty(rows, len(layer.weight)) for layer in (layers[:1] if is_gated else layers)]
    counts = (ceil_div(out.shape[1], _LINES // 2 if is_gated else _LINES) for out in outs)
    *_, tiles = starts = list(accumulate(counts, initial=0))
    described = [
        struct(*map(arguments.pointer, (*layer, out)), constant("i", start, *layer.layout))
        for layer, out, start in zip(layers, [*outs, None], starts, strict=False)
    ]
    absent = struct(NULL, NULL, NULL, constant("i", tiles, 0, 0, 0))
    argument = struct(
        arguments.pointer(in_vectors(x)),
        arguments.pointer(None if residual is None else residual.contiguous()),
        arguments.norm(norm),
        *described,
        *[absent] * (MOST_LAYERS - len(layers)),
        constant("i", rows, depth, tiles, is_gated, ACTIVATIONS.index(activation)),
    )

    blocks, warps = _shape(rows, line_bytes, tiles, arguments.target.processors)
    is_dense = all(_is_dense(layer.weight) for layer in layers)
    parameters = (cpp_type(x.dtype), 8 * ceil_div(rows, 8), is_dense, _STEPS, _WARPS_OF_SM)
    launch = Launch(
        sources_beside(__file__)("project.cu", "decode_project", *parameters),
        (argument,),
        grid=(blocks, 1, 1),
        block=(warps * WARP, 1, 1),
        shared_bytes=0 if norm.weight is None else staged_bytes,
        early=True,
    )
    arguments.launch(launch)
    return outs
