"""attention in plain PyTorch, and the terms of its error bound.

In float64 both work on a band of queries at a time, so that long sequences fit in memory.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from opkiln.core.contract import Terms
from opkiln.core.errors import NoKernelError
from opkiln.ops.attention.shapes import Arguments
from opkiln.ops.common.dropout import drop_threshold, keep_scale

_SCORES_IN_A_BAND = 2**26
_WORD = 2**32 - 1
_HALF_UNDERFLOW = 2.0**-14  # below this, float16 rounds as if the number were this large


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    given: Arguments
    scale: float

    @staticmethod
    def of(*arguments: Any) -> "_Inputs":
        """Repeat the heads of k and v, so that there is one for each head of q."""
        given = Arguments.of(*arguments)
        q, k, v = given[:3]
        if given.enable_gqa:
            k, v = (x.repeat_interleave(q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
        q = q.expand(*torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v))), -1, -1)
        if given.key_lengths is not None:
            k, v = (x.where(_are_within(given.key_lengths, q, x).mT, 0) for x in (k, v))
        return _Inputs(q, k, v, given, q.shape[-1] ** -0.5 if given.scale is None else given.scale)

    def bands(self) -> Iterator[slice]:
        per_query = math.prod(self.q.shape[:-2]) * self.k.shape[-2]
        height = max(1, _SCORES_IN_A_BAND // max(per_query, 1))
        return (slice(top, top + height) for top in range(0, max(self.q.shape[-2], 1), height))

    def seen(self, band: slice) -> Tensor | None:
        """Tell which keys each query sees, leaving the mask aside. None stands for all."""
        queries, keys = (torch.arange(x.shape[-2], device=x.device) for x in (self.q, self.k))
        (left, right), ahead = self.given.window, keys - queries[band, None]
        right = 0 if self.given.is_causal else right
        conditions = [ahead >= -left] * (left >= 0) + [ahead <= right] * (right >= 0)
        if self.given.key_lengths is not None:
            conditions.append(_are_within(self.given.key_lengths, self.q, self.k))
        return functools.reduce(torch.logical_and, conditions) if conditions else None

    def bias(self, band: slice) -> Tensor:
        """Return what is added to the scaled scores."""
        mask, seen = self.given.mask, self.seen(band)
        if mask is None:
            mask = self.q.new_zeros(())
        elif mask.dim() > 1 and mask.shape[-2] > 1:
            mask = mask[..., band, :]
        bias = mask.to(self.q.dtype).log() if mask.dtype == torch.bool else mask
        return bias if seen is None else bias.where(seen, -math.inf)

    def dropout(self, band: slice) -> Tensor | float:
        """Return what dropout multiplies each weight by. dropout.h explains the draws."""
        if not (rate := self.given.dropout_p):
            return 1.0
        *heads, queries, _ = self.q.shape
        counts = (math.prod(heads), queries, self.k.shape[-2])
        head, query, key = (torch.arange(n, device=self.q.device) for n in counts)
        stream, query = self.given.seed + head.view(*heads, 1, 1), query[band, None]
        origin = _philox(stream, stream >> 32)
        words = _philox(origin[0] + (query & ~8), origin[1] + (key & ~8))
        word = torch.where(query & 8 > 0, words[1], words[0])
        draws = torch.where(key & 8 > 0, word >> 16, word & 0xFFFF)
        return (draws >= drop_threshold(rate)).to(self.q.dtype) * keep_scale(rate)

    def p(self, band: slice) -> Tensor:
        scores = self.q[..., band, :] @ self.k.mT * self.scale + self.bias(band)
        dead = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(dead, 0).softmax(-1).masked_fill(dead, 0)

    def drift(self, band: slice, p: Tensor, number: int) -> Tensor:
        """Bound how far the rounding of S can move P, as a size among `number` terms."""
        sizes = self.q[..., band, :].abs() @ self.k.abs().mT * abs(self.scale)
        sizes = sizes * (8 + self.q.shape[-1] / 4) + 2 * self.bias(band).abs()
        moved = torch.where(p > 0, p * sizes, 0) / (8 + min(number, 4096) / 4)
        return moved * (1 - 2 * p) + p * moved.sum(-1, keepdim=True)


def _are_within(lengths: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Tell which keys lie within their lengths, in a shape that broadcasts to the scores'."""
    return torch.arange(k.shape[-2], device=k.device) < lengths.view(-1, *[1] * (q.dim() - 1))


def _philox(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    for turn in range(7):
        product = (low & _WORD) * 0xD256D193
        low, high = product >> 32 ^ high ^ turn * 0x9E3779B9, product
    return low & _WORD, high & _WORD


def attention(*arguments: Any) -> Tensor:
    given, is_exact = Arguments.of(*arguments), arguments[0].dtype == torch.float64
    if not is_exact and len(arguments) < len(given):
        return through(F, *arguments)
    x = _Inputs.of(*arguments)
    if not (is_exact or given.dropout_p):
        return F.scaled_dot_product_attention(*x[:3], x.bias(slice(None)), scale=x.scale)

    def of_band(band: slice, _: Tensor) -> Tensor:
        return (x.p(band) * x.dropout(band)).to(x.v.dtype) @ x.v

    first, *rest = x.bands()
    if not rest:
        return of_band(first, x.q)
    parts = (checkpoint(of_band, band, x.q, use_reentrant=False) for band in (first, *rest))
    return torch.cat(list(parts), -2)


def through(library: Any, *arguments: Any) -> Tensor:
    *tensors, is_causal, scale, enable_gqa = arguments
    return library.scaled_dot_product_attention(
        *tensors, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def through_flag_gems(library: Any, *arguments: Any) -> Tensor:
    if arguments[4]:
        raise NoKernelError("with FlagGems 5.0, a causal call can end in an illegal memory access")
    return through(library, *arguments)


def _rounded(x: Tensor) -> Tensor:
    """Return the `stored` size of a factor that is rounded to the input dtype for a product."""
    return torch.where(x != 0, x.abs().clamp(min=_HALF_UNDERFLOW), 0) / 4


def terms(*arguments: Any) -> Terms:
    x = _Inputs.of(*arguments)
    number, sizes, stored = x.k.shape[-2], [], []
    for band in x.bands():
        p, dropout = x.p(band), x.dropout(band)
        sizes.append((2 * p + x.drift(band, p, number)) * dropout @ x.v.abs())
        stored.append(_rounded(p) * dropout @ x.v.abs())
    return Terms(torch.cat(sizes, -2), number, torch.cat(stored, -2))


def gradient_terms(grad: Tensor, *arguments: Any) -> list[Terms]:
    """Each gradient is a product with P or with dS, so its terms are that product of their terms.

    Autograd sums them over groups and broadcasts.
    """
    leaves = [
        t.detach().abs().requires_grad_() if t is not None and t.is_floating_point() else None
        for t in arguments[:4]
    ]
    wanted = [leaf for leaf in leaves if leaf is not None]
    x = _Inputs.of(*arguments)
    group = (
        grad[..., 0, 0].numel() // max(arguments[1][..., :1, :1].numel(), 1) if grad.numel() else 1
    )
    number = max(x.k.shape[-2], group * x.q.shape[-2]) + x.v.shape[-1]
    sizes, stored = ([torch.zeros_like(leaf) for leaf in wanted] for _ in range(2))
    for band in x.bands():
        g = grad[..., band, :]
        for totals, (of_p, of_ds) in zip(
            (sizes, stored), _factor_terms(x, band, g, number), strict=True
        ):
            with torch.enable_grad():
                y = _Inputs.of(*leaves, *arguments[4:])  # type: ignore[arg-type]
                scores = y.q[..., band, :] @ y.k.mT * abs(y.scale)
                scores = scores if leaves[3] is None else scores + y.bias(band)
                parts = torch.autograd.grad((scores, of_p @ y.v), wanted, (of_ds, g.abs()))
            for total, part in zip(totals, parts, strict=True):
                total += part
    return [Terms(size, number, part) for size, part in zip(sizes, stored, strict=True)]


def _factor_terms(x: _Inputs, band: slice, g: Tensor, number: int) -> list[tuple[Tensor, Tensor]]:
    """Return the sizes of P and dS, and then their stored sizes."""

    def mean(values: Tensor) -> Tensor:
        return (p * values).sum(-1, keepdim=True)

    p, dropout = x.p(band), x.dropout(band)
    moved = 2 * p + x.drift(band, p, number)
    dp, magnitudes = g @ x.v.mT * dropout, g.abs() @ x.v.abs().mT * dropout
    centred = dp - mean(dp)
    size = moved * centred.abs() + p * (magnitudes + mean(magnitudes))
    size += p * (moved * dp.abs()).sum(-1, keepdim=True)
    # D comes from the stored result, whose roundings are independent of each other.
    squares = (p * dropout @ x.v).square() + (p * dropout).square() @ x.v.square()
    blur = (g.square() * squares).sum(-1, keepdim=True).sqrt() + mean(dp).abs() / 4
    return [(moved * dropout, size), (_rounded(p) * dropout, _rounded(p * centred) + p * blur)]
