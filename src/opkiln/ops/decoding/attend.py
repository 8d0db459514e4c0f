"""The launch of attend.cu."""

import torch
from torch import Tensor

from opkiln.backends.cuda.limits import WARP
from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import sources_beside
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Launch, Struct, constant, struct
from opkiln.ops.decoding.arguments import DTYPES, Arguments, Norm

_COLUMNS_OF_LANE, _LARGEST_HEAD = 8, 256
_PART_FLOATS = 3  # A part is a maximum, a sum and an output.
_WARPS, _MOST_SPLITS, _KEYS_WORTH_A_BLOCK = 8, 32, 2048


def can_attend(keys: Tensor, values: Tensor) -> bool:
    size = keys.shape[-1]
    fits = size % _COLUMNS_OF_LANE == 0 and size <= _LARGEST_HEAD
    return (
        fits and keys.dtype in DTYPES and (keys.shape, keys.dtype) == (values.shape, values.dtype)
    )


def attend(
    new: tuple[Tensor, Tensor, Tensor],
    norms: tuple[Norm, Norm],
    tables: tuple[Tensor, Tensor] | None,
    cache: tuple[Tensor, Tensor],
    length: Tensor,
    mask: Tensor,
    tickets: Tensor,
    scale: float,
    softcap: float = 0.0,
) -> Tensor:
    """Append a token to the cache, at index `length`, and return what its queries attend to.

    `new` is Q, K and V, each (sequences, heads, size). Q and K first go through their RMSNorms, and
    are turned as by `rope` with the `tables` cos and sin. These and the boolean `mask` have a row
    for each sequence, or one for all. `tickets` holds an int32 zero for each query head. No kernel
    that may still be running may write `length` or the cache.
    """
    (sequences, heads, size), (_, key_heads, capacity, _) = new[0].shape, cache[0].shape
    arguments, out = Arguments(length.device), new[0].new_empty(new[0].shape)
    group, padded = heads // key_heads, max(power_of_two_from(size), WARP)

    # Heads share a block only if there is more than enough work to fill the card.
    processors = arguments.target.processors
    is_plenty = sequences * heads * ceil_div(capacity, _KEYS_WORTH_A_BLOCK) > processors
    together = next(n for n in ((4, 3, 2, 1) if is_plenty else (1,)) if group % n == 0)
    unroll = (16 if together == 1 else 8) // out.itemsize
    # A split is at least the keys that a block has in flight at once.
    least_split = unroll * _WARPS * WARP * _COLUMNS_OF_LANE // padded
    to_fill = max(1, processors * together // (sequences * heads))
    splits = min(ceil_div(capacity, least_split), to_fill, _MOST_SPLITS)
    parts = out.new_empty(out.numel() * splits * _PART_FLOATS, dtype=torch.float32)

    def described(x: Tensor, norm: Norm) -> Struct:
        x = x if x.stride(2) == 1 else x.contiguous()
        return struct(arguments.pointer(x), arguments.norm(norm), constant("i", *x.stride()[:2]))

    cos, sin = (each.contiguous() for each in tables) if tables else (None, None)
    turned = 0 if cos is None else cos.shape[1]
    table_step = 0 if cos is None or len(cos) == 1 else turned
    mask_step = 0 if len(mask) == 1 else capacity
    argument = struct(
        *map(described, new, (*norms, Norm())),
        *map(arguments.pointer, (cos, sin, *cache, out, mask.contiguous(), length, parts, tickets)),
        constant("i", size, turned, table_step, mask_step, group, capacity, least_split),
        constant("f", scale, softcap),
    )
    parameters = (cpp_type(out.dtype), padded, together, unroll, _WARPS)
    source = sources_beside(__file__)("attend.cu", "decode_attend", *parameters)
    grid = (splits, heads // together, sequences)
    arguments.launch(Launch(source, (argument,), grid, (_WARPS * WARP, 1, 1), early=True))
    return out
