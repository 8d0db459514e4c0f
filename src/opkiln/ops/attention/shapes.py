"""Check the arguments of attention and its gradients, and describe their results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opkiln.core.dtypes import dtype_name, dtype_names, widened
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import Shape, TensorInfo, at_least_one, dense, dense_like
from opkiln.ops.attention.heads import leading_shapes
from opkiln.ops.common.arguments import check_given
from opkiln.ops.common.dropout import check_dropout

LARGEST_HEAD = 256
_LONGEST = 2**31 - 2**10
NO_WINDOW = (-1, -1)


class Arguments(NamedTuple):
    """Those of the extended overloads, which the plain ones are a special case of."""

    q: Any
    k: Any
    v: Any
    mask: Any
    key_lengths: Any
    seed: Any
    is_causal: bool
    scale: float | None
    enable_gqa: bool
    dropout_p: float
    window: Sequence[int]

    @staticmethod
    def of(*given: Any) -> "Arguments":
        """Take the arguments of either kind of forward overload."""
        if len(given) == len(Arguments._fields):
            return Arguments(*given)
        return Arguments._make((*given[:4], None, None, *given[4:], 0.0, NO_WINDOW))


def _rows_like(x: TensorInfo, shape: Shape) -> TensorInfo:
    """Describe a tensor of dense rows, which lie in the same order as those of x."""
    rows = dense_like(shape[:-1], x.dtype, TensorInfo(x.shape[:-1], x.strides[:-1], x.dtype))
    width = at_least_one(shape[-1])
    return TensorInfo(shape, (*(stride * width for stride in rows.strides), 1), x.dtype)


def _check_sizes(q: TensorInfo, k: TensorInfo, v: TensorInfo) -> None:
    if not q.dtype == k.dtype == v.dtype:
        dtypes = dtype_names([q.dtype, k.dtype, v.dtype])
        raise OpkilnError(f"the dtypes of q, k and v must match outside autocast, got {dtypes}")
    if min(q.rank, k.rank, v.rank) < 2:
        problem = "each must be (..., length, head size)"
    elif q.shape[-1] != k.shape[-1]:
        problem = "q and k must have the same head size"
    elif k.shape[-2] != v.shape[-2]:
        problem = "k and v must have the same length"
    elif not (0 < q.shape[-1] <= LARGEST_HEAD and 0 < v.shape[-1] <= LARGEST_HEAD):
        problem = f"head sizes must be from 1 to {LARGEST_HEAD}"
    elif q.shape[-2] > _LONGEST or k.shape[-2] > _LONGEST:
        problem = f"lengths must be at most {_LONGEST}"
    else:
        return
    raise OpkilnError(f"{problem}, got q {q.shape}, k {k.shape} and v {v.shape}")


def _check_mask(mask: TensorInfo, scores: Shape, dtype: torch.dtype, is_causal: bool) -> None:
    if is_causal:
        raise OpkilnError("attn_mask and is_causal exclude each other; make the mask itself causal")
    accepted = list(dict.fromkeys([torch.bool, torch.float32, dtype]))
    if mask.dtype not in accepted:
        raise OpkilnError(
            f"attn_mask has dtype {dtype_name(mask.dtype)}; accepted: {dtype_names(accepted)}"
        )
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.rank > len(scores) or any(own != 1 and own != size for own, size in pairs):
        raise OpkilnError(
            f"attn_mask of shape {mask.shape} does not broadcast to the scores' shape {scores}"
        )


def _check_extras(x: Arguments, heads: Shape) -> None:
    if len(x.window) != 2 or min(x.window) < -1:
        raise OpkilnError(f"window must be (left, right), each from -1 up, got {tuple(x.window)}")
    check_dropout(x.dropout_p, x.seed)
    if x.key_lengths is None:
        return
    if not heads or x.key_lengths.shape != heads[:1]:
        raise OpkilnError(
            f"key_lengths must have one length for each item along q's first dimension, "
            f"got shape {x.key_lengths.shape} beside q {x.q.shape}"
        )


def result(*given: Any) -> TensorInfo:
    x = Arguments.of(*given)
    _check_sizes(x.q, x.k, x.v)
    heads, kv_heads = leading_shapes(x.q, x.k, x.v, x.enable_gqa)
    if x.mask is not None:
        _check_mask(x.mask, (*heads, x.q.shape[-2], x.k.shape[-2]), x.q.dtype, x.is_causal)
    _check_extras(x, heads)
    if x.key_lengths is not None and heads[0] != kv_heads[0]:
        raise OpkilnError("heads that share their keys cannot have key_lengths of their own")
    return _rows_like(x.q, (*heads, x.q.shape[-2], x.v.shape[-1]))


def result_with_stats(*given: Any) -> list[TensorInfo]:
    out = result(*given)
    return [out, dense((*out.shape[:-1], 2), widened(out.dtype))]


def _forward_of(given: tuple[Any, ...]) -> Arguments:
    """Check what a gradient operator is given, and return the arguments of the forward call."""
    inputs, options = (6, 5) if len(given) > len(Arguments._fields) else (4, 3)
    x = Arguments.of(*given[:inputs], *given[inputs + 3 : inputs + 3 + options])
    out, stats = result_with_stats(*x)
    names = ("out", "stats", "dout")
    for name, saved, wanted in zip(names, given[inputs:], (out, stats, out), strict=False):
        check_given(name, saved, wanted)
    return x


def gradients(*given: Any) -> list[TensorInfo]:
    """A group's heads are summed here, and a broadcast batch by the gradient rule."""
    x = _forward_of(given)
    heads, kv_heads = leading_shapes(x.q, x.k, x.v, x.enable_gqa)
    pairs = ((x.q, heads), (x.k, kv_heads), (x.v, kv_heads))
    return [_rows_like(each, (*leading, *each.shape[-2:])) for each, leading in pairs]


def mask_gradient(*given: Any) -> TensorInfo:
    if (mask := _forward_of(given).mask).dtype == torch.bool:
        raise OpkilnError("a boolean attn_mask has no gradient")
    return dense(mask.shape, mask.dtype)
