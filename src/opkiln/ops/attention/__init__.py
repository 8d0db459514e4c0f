"""attention: softmax(scale q k^T + mask) v, without ever storing the scores.

The overload `stats` also gives two numbers for each query: its largest score, and 1 / (the sum of
e^(score - largest)). From them the gradient computes P again. Both are 0 for a query that sees no
key. Their usual form is one log-sum-exp, but that rounds the sum away beside a score such as the
-3e38 that models use for masking.
"""

import math
import numbers
import sys
from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Gradient, Operator
from opkiln.core.dtypes import FLOATS, dtype_name, dtype_names, widened
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import Shape, TensorInfo, at_least_one, dense, dense_like
from opkiln.dispatch import call, declare
from opkiln.dispatch.subclasses import has_own_meaning
from opkiln.ops.attention import reference, samples
from opkiln.ops.attention.heads import leading_shapes
from opkiln.ops.common.gradients import sum_to_shape
from opkiln.ops.copy import RESHAPE

LARGEST_HEAD = 256
_LONGEST = 2**31 - 2**10
_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? attn_mask"
_TENSORS = ("q", "k", "v", "attn_mask")
_OPTIONS = "bool is_causal, float? scale, bool enable_gqa"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention` with no dropout.

    Head sizes go from 1 to 256. A query that sees no key gives zeros. The result is laid out as q
    is, so heads that came from a `(B, S, H, D)` tensor merge again without a copy. The mask may be
    PyTorch's `causal_upper_left` or `causal_lower_right`.
    """
    if scale is not None and type(scale) is not float:
        if not isinstance(scale, (numbers.Real, torch.SymFloat)):
            raise OpkilnError(f"attention: scale must be a number, got {type(scale).__name__}")
        scale = float(scale)
    if attn_mask is not None and type(attn_mask) is not Tensor and _is_causal_bias(attn_mask):
        attn_mask, is_causal = _from_causal_bias(attn_mask, q, k, is_causal)
    tensors, options = (q, k, v, attn_mask), (is_causal, scale, enable_gqa)
    if out is None and torch.is_grad_enabled():
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor.requires_grad:
                if any(map(has_own_meaning, tensors)):
                    break
                return call(WITH_STATS, tensors, (), options, backend, variant)[0]
    return call(ATTENTION, tensors, (), options, backend, variant, out)


def _is_causal_bias(mask: Any) -> bool:
    """Its module takes a second to import, and only a caller who has done so can have one."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _from_causal_bias(bias: Any, q: Any, k: Any, is_causal: bool) -> tuple[Tensor | None, bool]:
    """Return the `attn_mask` and the `is_causal` that mean the same."""
    if is_causal:
        raise OpkilnError("attention: a CausalBias and is_causal exclude each other")
    queries, keys = lengths = bias.seq_len_q, bias.seq_len_kv
    given = tuple(x.shape[-2] for x in (q, k) if isinstance(x, Tensor) and x.dim() > 1)
    if given != lengths:
        raise OpkilnError(f"attention: the CausalBias is for lengths {lengths}, got {given}")
    if bias.variant.name == "UPPER_LEFT" or queries == keys:
        return None, True
    if queries == 1:
        return None, False
    return torch.ones(lengths, dtype=torch.bool, device=q.device).tril(keys - queries), False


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


def _infer(
    q: TensorInfo,
    k: TensorInfo,
    v: TensorInfo,
    mask: TensorInfo | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> TensorInfo:
    _check_sizes(q, k, v)
    heads, _ = leading_shapes(q, k, v, enable_gqa)
    if mask is not None:
        _check_mask(mask, (*heads, q.shape[-2], k.shape[-2]), q.dtype, is_causal)
    return _rows_like(q, (*heads, q.shape[-2], v.shape[-1]))


def _infer_with_stats(*arguments: Any) -> list[TensorInfo]:
    out = _infer(*arguments)
    return [out, dense((*out.shape[:-1], 2), widened(out.dtype))]


def _check_saved(arguments: tuple[Any, ...]) -> None:
    """`arguments` are those of a gradient operator."""
    out, stats = _infer_with_stats(*arguments[:4], *arguments[7:10])
    names = ("out", "stats", "dout")
    for name, given, wanted in zip(names, arguments[4:7], (out, stats, out), strict=True):
        if given.shape != wanted.shape or given.dtype != wanted.dtype:
            raise OpkilnError(
                f"{name} must be {dtype_name(wanted.dtype)} of shape {wanted.shape}, "
                f"got {dtype_name(given.dtype)} of shape {given.shape}"
            )


def _infer_grad(*arguments: Any) -> list[TensorInfo]:
    """A group's heads are summed here, and a broadcast batch by the gradient rule."""
    _check_saved(arguments)
    q, k, v = arguments[:3]
    heads, kv_heads = leading_shapes(q, k, v, arguments[9])
    pairs = ((q, heads), (k, kv_heads), (v, kv_heads))
    return [_rows_like(x, (*leading, *x.shape[-2:])) for x, leading in pairs]


def _infer_mask_grad(*arguments: Any) -> TensorInfo:
    _check_saved(arguments)
    if (mask := arguments[3]).dtype == torch.bool:
        raise OpkilnError("a boolean attn_mask has no gradient")
    return dense(mask.shape, mask.dtype)


def _from_stats(b: Backward, *saved: Tensor) -> list[Tensor | None]:
    grad, *of_stats = b.grads
    if any(each is not None for each in of_stats):
        raise OpkilnError("attention: the statistics have no gradient")
    if grad.stride(-1) != 1 or grad.stride(-2) == 0:  # as from a sum; the fast kernels need rows
        grad = b.run(RESHAPE, grad, tuple(grad.shape))
    arguments = (*(saved or b.saved), grad, *b.attributes)
    gradients: list[Tensor | None] = [None] * 3
    if any(b.needed[:3]):
        broadcast = b.run(GRAD, *arguments, torch.are_deterministic_algorithms_enabled())
        for at, each in enumerate(broadcast):
            gradients[at] = sum_to_shape(b, each, b.shapes[at]) if b.needed[at] else None
    return [*gradients, b.run(MASK_GRAD, *arguments) if b.needed[3] else None]


def _from_inputs(b: Backward) -> list[Tensor | None]:
    """Only `torch.ops` callers come here; `attention` itself saves the statistics."""
    return _from_stats(b, *b.saved, *b.run(WITH_STATS, *b.saved, *b.attributes))


def _public(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *options: Any, **by: Any) -> Any:
    is_causal, scale, enable_gqa = options
    return attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa, **by)


def _cost(backward: bool, *arguments: Any) -> tuple[int, int]:
    """Flops count the scores that are seen, and the five products of the usual backward pass."""
    q, k, v, mask = (None if x is None else TensorInfo.of(x) for x in arguments[:4])
    assert q is not None and k is not None and v is not None
    out = _infer(q, k, v, mask, *arguments[4:])
    queries, keys = q.shape[-2], k.shape[-2]
    diagonal = min(queries, keys)
    seen = queries * keys
    if arguments[4]:
        seen = diagonal * (diagonal + 1) // 2 + (queries - diagonal) * keys
    depth = 3 * q.shape[-1] + 2 * v.shape[-1] if backward else q.shape[-1] + v.shape[-1]
    nbytes = sum(x.nbytes for x in (q, k, v, out)) * (1 + backward) + (mask.nbytes if mask else 0)
    return nbytes, 2 * math.prod(out.shape[:-2]) * seen * depth


def _scratch_allowance(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> int:
    """The gradient may sum dQ in float32, beside the usual hundredth of the inputs."""
    return 4 * q.numel() + (q.nbytes + k.nbytes + v.nbytes) // 100


def _declare(name: str, schema: str, infer: Any, **contract: Any) -> Operator:
    masks = {"attn_mask": (torch.bool, *FLOATS)}
    batching = Batching(broadcasts="_grad" not in name)
    op = Operator(name, schema, infer, own_dtypes=masks, batching=batching, **contract)
    return declare(op, __name__)


ATTENTION: Operator = _declare(
    "attention",
    f"({_INPUTS}, {_OPTIONS}) -> Tensor",
    _infer,
    reference=reference.attention,
    terms=reference.terms,
    gradient=Gradient(
        _from_inputs, saves=_TENSORS, terms=reference.gradient_terms, varies_on=("cuda",)
    ),
    public=_public,
    autocast="lower",
    autocast_as="scaled_dot_product_attention",
    cost=_cost,
    uses_tensor_cores=True,
    scratch_allowance=_scratch_allowance,
    cases=samples.cases,
    workloads=samples.WORKLOADS,
    peers={"flag_gems": reference.through_flag_gems},
)
WITH_STATS: Operator = _declare(
    "attention.stats",
    f"({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor)",
    _infer_with_stats,
    output_names=("out", "stats"),
    gradient=Gradient(_from_stats, saves=(*_TENSORS, "out", "stats")),
    autocast="lower",
    autocast_as="scaled_dot_product_attention",
)
_SAVED = "Tensor out, Tensor stats, Tensor dout"
GRAD: Operator = _declare(
    "attention_grad",
    f"({_INPUTS}, {_SAVED}, {_OPTIONS}, bool deterministic) -> (Tensor, Tensor, Tensor)",
    _infer_grad,
    output_names=("dq", "dk", "dv"),
)
MASK_GRAD: Operator = _declare(
    "attention_grad.mask",
    f"({_INPUTS.replace('?', '')}, {_SAVED}, {_OPTIONS}) -> Tensor",
    _infer_mask_grad,
    output_names=("dmask",),
)
