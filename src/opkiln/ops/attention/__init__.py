"""attention: softmax(scale q k^T + mask) v, without ever storing the scores.

The overload `stats` also gives two numbers for each query: its largest score, and 1 / (the sum of
e^(score - largest)). From them the gradient computes P again. Both are 0 for a query that sees no
key. Their usual form is one log-sum-exp, but that rounds the sum away beside a score such as the
-3e38 that models use for masking.

The `extended` overloads also take key lengths, dropout and a window.
"""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Gradient, Operator
from opkiln.core.dtypes import FLOATS
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import call, declare, foreign
from opkiln.ops.attention import flex, reference, samples, shapes
from opkiln.ops.attention.shapes import NO_WINDOW, Arguments
from opkiln.ops.common.arguments import integers, real_number
from opkiln.ops.common.dropout import draw_seed
from opkiln.ops.common.gradients import is_for_training, only_first_gradient, sum_to_shape
from opkiln.ops.copy import RESHAPE


class Overloads(NamedTuple):
    """The operators that take one set of arguments."""

    forward: Operator
    with_stats: Operator
    grad: Operator
    mask_grad: Operator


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
    dropout_p: float = 0.0,
    window: tuple[int, int] | None = None,
    key_lengths: Tensor | None = None,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`.

    With `window=(left, right)`, query i sees the keys from i - left to i + right; -1 is no bound.
    `key_lengths` has an integer for each item of the batch, and keys past it are never read.
    Dropout draws from PyTorch's generator, but removes other weights than PyTorch's would.

    Head sizes go from 1 to 256. A query that sees no key gives zeros. The result is laid out as q
    is, so heads that came from a `(B, S, H, D)` tensor merge again without a copy. The mask may be
    PyTorch's `causal_upper_left` or `causal_lower_right`.
    """
    if scale is not None and type(scale) is not float:
        scale = real_number("attention", "scale", scale)
    if attn_mask is not None and type(attn_mask) is not Tensor and _is_causal_bias(attn_mask):
        attn_mask, is_causal, window = _from_causal_bias(attn_mask, q, k, is_causal, window)
    if type(dropout_p) is not float:
        dropout_p = real_number("attention", "dropout_p", dropout_p)
    if not dropout_p and window is None and key_lengths is None:
        options = (is_causal, scale, enable_gqa)
        return _attend(PLAIN, (q, k, v, attn_mask), options, backend, variant, out)

    if foreign.is_foreign(q):
        keywords: dict[str, Any] = {
            "is_causal": is_causal,
            "scale": scale,
            "enable_gqa": enable_gqa,
        }
        keywords |= {
            "dropout_p": dropout_p,
            "window": window,
            "backend": backend,
            "variant": variant,
        }
        return foreign.through_tensors(
            "attention",
            lambda own, into: attention(*own[:4], key_lengths=own[4], out=into, **keywords),
            (q, k, v, attn_mask, key_lengths),
            out,
        )
    needs_seed = dropout_p and isinstance(q, Tensor)
    seed = draw_seed(q.device) if needs_seed else None
    bounds = NO_WINDOW if window is None else integers("attention", "window", window)
    tensors, more = (q, k, v, attn_mask, key_lengths, seed), (dropout_p, bounds)
    return _attend(EXTENDED, tensors, (is_causal, scale, enable_gqa, *more), backend, variant, out)


def _attend(
    ops: Overloads,
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if is_for_training(tensors, out):
        return call(ops.with_stats, tensors, (), options, backend, variant)[0]
    return call(ops.forward, tensors, (), options, backend, variant, out)


def _is_causal_bias(mask: Any) -> bool:
    """Its module takes a second to import, and only a caller who has done so can have one."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _from_causal_bias(bias: Any, q: Any, k: Any, is_causal: bool, window: Any) -> tuple[Any, ...]:
    """Return the `attn_mask`, the `is_causal` and the `window` that mean the same."""
    if is_causal:
        raise OpkilnError("attention: a CausalBias and is_causal exclude each other")
    queries, keys = lengths = bias.seq_len_q, bias.seq_len_kv
    given = tuple(x.shape[-2] for x in (q, k) if isinstance(x, Tensor) and x.dim() > 1)
    if given != lengths:
        raise OpkilnError(f"attention: the CausalBias is for lengths {lengths}, got {given}")
    if bias.variant.name == "UPPER_LEFT" or queries == keys:
        return None, True, window
    if queries == 1:
        return None, False, window
    mask = torch.ones(lengths, dtype=torch.bool, device=q.device).tril(keys - queries)
    return mask, False, window


def _from_stats(
    family: Callable[[], Overloads], b: Backward, *saved: Tensor
) -> list[Tensor | None]:
    grad = only_first_gradient(b, "attention")
    if grad.stride(-1) != 1 or grad.stride(-2) == 0:  # as from a sum; the fast kernels need rows
        grad = b.run(RESHAPE, grad, tuple(grad.shape))
    arguments = (*(saved or b.saved), grad, *b.attributes)
    gradients: list[Tensor | None] = [None] * len(b.needed)
    if any(b.needed[:3]):
        broadcast = b.run(family().grad, *arguments, torch.are_deterministic_algorithms_enabled())
        for at, each in enumerate(broadcast):
            gradients[at] = sum_to_shape(b, each, b.shapes[at]) if b.needed[at] else None
    if b.needed[3]:
        gradients[3] = b.run(family().mask_grad, *arguments)
    return gradients


def _from_inputs(family: Callable[[], Overloads], b: Backward) -> list[Tensor | None]:
    """Only `torch.ops` callers come here; `attention` itself saves the statistics."""
    return _from_stats(family, b, *b.saved, *b.run(family().with_stats, *b.saved, *b.attributes))


def _cost(backward: bool, *given: Any) -> tuple[int, int]:
    """Flops count the scores in the band, and the five products of the usual backward pass."""
    x = Arguments.of(*(TensorInfo.of(each) if isinstance(each, Tensor) else each for each in given))
    out, queries, keys = shapes.result(*x), x.q.shape[-2], x.k.shape[-2]
    left, right = (max(queries, keys) if bound < 0 else bound for bound in x.window)
    right = 0 if x.is_causal else right
    seen = sum(max(0, min(keys, i + right + 1) - max(0, i - left)) for i in range(queries))
    qk_size, v_size = x.q.shape[-1], x.v.shape[-1]
    depth = 3 * qk_size + 2 * v_size if backward else qk_size + v_size
    nbytes = sum(each.nbytes for each in (x.q, x.k, x.v, out)) * (1 + backward)
    return nbytes + (x.mask.nbytes if x.mask else 0), 2 * math.prod(out.shape[:-2]) * seen * depth


def _scratch_allowance(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> int:
    """The gradient may sum dQ in float32, beside the usual hundredth of the inputs."""
    return 4 * q.numel() + (q.nbytes + k.nbytes + v.nbytes) // 100


def _declare(
    family: Callable[[], Overloads], names: list[str], inputs: str, options: str, **forward: Any
) -> Overloads:
    saves = tuple(each.split()[1] for each in inputs.split(", "))
    saved = f"{inputs}, Tensor out, Tensor stats, Tensor dout, {options}"
    dtypes = {"attn_mask": (torch.bool, *FLOATS), "key_lengths": (torch.int32, torch.int64)}
    dtypes["seed"] = (torch.int64,)
    autocast: dict[str, Any] = {"autocast": "lower", "autocast_as": "scaled_dot_product_attention"}

    def overload(name: str, schema: str, infer: Any, **contract: Any) -> Operator:
        # A batch in front would renumber the heads for dropout, and displace that of key_lengths.
        batching = None if "seed" in saves else Batching(broadcasts="_grad" not in name)
        op = Operator(name, schema, infer, own_dtypes=dtypes, batching=batching, **contract)
        return declare(op, __name__)

    def public(*arguments: Any, **choice: Any) -> Tensor:
        return _attend(family(), arguments[: len(saves)], arguments[len(saves) :], **choice)

    gradient = Gradient(
        partial(_from_inputs, family),
        saves=saves,
        terms=reference.gradient_terms,
        varies_on=("cuda",),
    )
    return Overloads(
        overload(
            names[0],
            f"({inputs}, {options}) -> Tensor",
            shapes.result,
            reference=reference.attention,
            terms=reference.terms,
            gradient=gradient,
            public=public,
            cost=_cost,
            uses_tensor_cores=True,
            scratch_allowance=_scratch_allowance,
            **autocast,
            **forward,
        ),
        overload(
            names[1],
            f"({inputs}, {options}) -> (Tensor, Tensor)",
            shapes.result_with_stats,
            output_names=("out", "stats"),
            gradient=Gradient(partial(_from_stats, family), saves=(*saves, "out", "stats")),
            **autocast,
        ),
        overload(
            names[2],
            f"({saved}, bool deterministic) -> (Tensor, Tensor, Tensor)",
            shapes.gradients,
            output_names=("dq", "dk", "dv"),
        ),
        overload(
            names[3],
            f"({saved.replace('? attn_mask', ' attn_mask')}) -> Tensor",
            shapes.mask_gradient,
            output_names=("dmask",),
        ),
    )


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? attn_mask"
_OPTIONS = "bool is_causal, float? scale, bool enable_gqa"
PLAIN: Overloads = _declare(
    lambda: PLAIN,
    ["attention", "attention.stats", "attention_grad", "attention_grad.mask"],
    _INPUTS,
    _OPTIONS,
    cases=samples.cases,
    workloads=samples.WORKLOADS,
    peers={"flag_gems": reference.through_flag_gems},
)
EXTENDED: Overloads = _declare(
    lambda: EXTENDED,
    [
        "attention.extended",
        "attention.extended_stats",
        "attention_grad.extended",
        "attention_grad.extended_mask",
    ],
    f"{_INPUTS}, Tensor? key_lengths, Tensor? seed",
    f"{_OPTIONS}, float dropout_p, int[] window",
    cases=samples.extended_cases,
    workloads=samples.EXTENDED_WORKLOADS,
    peers={"torch.nn.attention.flex_attention": flex.through_flex},
)
FORWARD = (*PLAIN[:2], *EXTENDED[:2])
GRADS, MASK_GRADS = (PLAIN.grad, EXTENDED.grad), (PLAIN.mask_grad, EXTENDED.mask_grad)
