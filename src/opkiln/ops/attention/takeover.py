"""When `attention` replaces `scaled_dot_product_attention`.

With dropout, ours removes other weights than PyTorch's. Reentrant checkpointing makes a call first
without autograd and then with it, so there the rule must not ask whether the call trains.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.tensors import TensorInfo
from opkiln.ops.attention import PLAIN, attention
from opkiln.ops.common.takeover import (
    GPU_BOUND,
    NO_FASTER,
    TOO_SMALL,
    UNMEASURED,
    Request,
    Situation,
    Takeover,
    power,
)

_SHORTEST, _LEAST_WORK_ON_CPU, _HEADS_ON_CPU = 128, 2**25, (64, 128)


def _why_not(at: Situation, *given: Any) -> str | None:
    (q, k, v, mask), (dropout_p, *options) = map(at.lowered, given[:4]), given[4:]
    if not at.allows_fused_attention:
        return "PyTorch's fused attention is turned off"
    if not at.multiplies_well:
        return UNMEASURED
    PLAIN.forward.infer(q, k, v, mask, *options)
    if q.rank != 4 or not 0 <= dropout_p < 1:
        return NO_FASTER
    if at.on_cpu:
        return _why_not_on_cpu(q, k, mask, dropout_p)
    if q.numel < GPU_BOUND or min(q.shape[-2], k.shape[-2]) < _SHORTEST:
        return TOO_SMALL
    if at.is_deterministic and q.dtype != torch.float32:
        return "deterministic algorithms are on"
    return None


def _why_not_on_cpu(q: TensorInfo, k: TensorInfo, mask: Any, dropout_p: float) -> str | None:
    if dropout_p:
        return "it has dropout"
    if q.shape[-2] < _SHORTEST or q.numel * k.shape[-2] < _LEAST_WORK_ON_CPU:
        return TOO_SMALL
    return None if mask is None and q.shape[-1] in _HEADS_ON_CPU else NO_FASTER


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    dropout_p, is_causal, scale, enable_gqa = options
    if mask is not None and mask.stride(-1) != 1:  # The fastest kernels read a mask by rows.
        distinct = [slice(None if step else 1) for step in mask.stride()[:-1]]
        mask = mask[tuple(distinct)].contiguous()
    return attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, dropout_p=dropout_p
    )


def _call(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Request:
    return Request((query, key, value, attn_mask), (dropout_p, is_causal, scale, enable_gqa))


_ROW = (
    f"`scaled_dot_product_attention` with {_SHORTEST} or more queries",
    f"on AVX2 only: no mask or dropout, a head size of {' or '.join(map(str, _HEADS_ON_CPU))}, "
    f"and {power(_LEAST_WORK_ON_CPU)} multiplications in QK^T",
    f"on Hopper only: from {power(GPU_BOUND)}, with {_SHORTEST} or more keys; in 16 bits, with "
    "deterministic algorithms off",
)
_CALLS = {F.scaled_dot_product_attention: _call}
TAKEOVERS = [Takeover("attention", _run, _why_not, _ROW, _CALLS, helps_inductor=True)]
