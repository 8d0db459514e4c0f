"""The twins of the rules in rules.h, for the kernels in backends/triton/row_kernels.py."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor

from opkiln.backends.triton.row_kernels import Rule, Values, row_sum


@triton.jit
def _rounded_quotient(a: tensor, b: tensor) -> tensor:
    """In float32, a / b is a product, which might be fused with only some of its uses."""
    if a.dtype == tl.float32:
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def _about(summary: Values, other: tensor) -> Values:
    """Return a summary's two sums, as they would be about another center."""
    count, center, total, squares = summary
    moved = total + count * (center - other)
    return moved, squares + (center - other) * (total + moved)


@triton.jit
def _stats(summary: Values, eps: tensor) -> Values:
    count, center, total, squares = summary
    offset = total / count
    variance = squares / count - offset * offset
    r = 1 / tl.sqrt(tl.where(variance < 0, 0, variance) + eps)
    return center, r, offset * r


@triton.jit
def _normalized(x: tensor, stats: Values) -> tensor:
    center, r, shift = stats
    return (x - center) * r - shift


@triton.jit
def _of_x(p: Values, stats: Values, inputs: Values, sums: Values) -> tensor:
    x, w, g = inputs
    return stats[1] * (g * w - sums[0] / p.length - _normalized(x, stats) * (sums[1] / p.length))


class LayerNorm(Rule):
    @staticmethod
    @triton.jit
    def summarize(p: Values, own: Values, column: tensor, count: tensor, inputs: Values) -> Values:
        x, inside = inputs[0], column < p.length
        center = _rounded_quotient(row_sum(x), count)
        d = tl.where(inside, x - center, 0)
        return count, center, row_sum(d), row_sum(d * d)

    @staticmethod
    @triton.jit
    def merge(a: Values, b: Values) -> Values:
        center = _rounded_quotient(a[0] * a[1] + b[0] * b[1], a[0] + b[0])
        of_a, of_b = _about(a, center), _about(b, center)
        return a[0] + b[0], center, of_a[0] + of_b[0], of_a[1] + of_b[1]

    @staticmethod
    @triton.jit
    def conclude(p: Values, own: Values, summary: Values) -> Values:
        return _stats(summary, p.eps)

    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        x, w, b = inputs
        return (_normalized(x, _stats(summary, p.eps)) * w + b,)


class LayerNormGrad(Rule):
    @staticmethod
    @triton.jit
    def summarize(p: Values, own: Values, column: tensor, count: tensor, inputs: Values) -> Values:
        x, w, g = inputs
        return row_sum(g * w), row_sum(tl.where(column < p.length, g * w * _normalized(x, own), 0))

    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        return (_of_x(p, own, inputs, summary),)


class LayerNormAffineGrad(LayerNormGrad):
    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        x, _w, g = inputs
        return _of_x(p, own, inputs, summary), g * _normalized(x, own), g
