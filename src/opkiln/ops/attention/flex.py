"""A window or a key length in PyTorch's FlexAttention, which skips hidden tiles as we do."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln.core.errors import NoKernelError
from opkiln.ops.attention.shapes import Arguments


def through_flex(library: Any, *arguments: Any) -> Tensor:
    given = Arguments.of(*arguments)
    if given.mask is not None or given.key_lengths is not None or given.dropout_p:
        raise NoKernelError("FlexAttention is timed only with a window")
    window = (given.window[0], 0 if given.is_causal else given.window[1])
    options: dict[str, Any] = {"scale": given.scale, "enable_gqa": given.enable_gqa}
    return flex(library, *given[:3], window=window, **options)


def flex(
    library: Any,
    *qkv: Tensor,
    window: tuple[int, int] = (-1, -1),
    length: int | None = None,
    **options: Any,
) -> Tensor:
    """`library` is `torch.nn.attention.flex_attention`. Only the first `length` keys are seen."""
    queries, keys = (x.shape[-2] for x in qkv[:2])
    tiles = _block_mask(library, queries, keys, window, length or keys, qkv[0].device)
    return _compiled(library)(*qkv, block_mask=tiles, **options)


@functools.cache
def _compiled(library: Any) -> Callable[..., Tensor]:
    return torch.compile(library.flex_attention, dynamic=False)


@functools.cache
def _block_mask(
    library: Any, queries: int, keys: int, window: tuple[int, int], length: int, device: Any
) -> Any:
    left, right = (side if side >= 0 else queries + keys for side in window)

    def is_seen(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= query - left) & (key <= query + right) & (key < length)

    return library.create_block_mask(is_seen, None, None, queries, keys, device=device)
