"""The twins of the rules in rules.h, for the kernels in backends/triton/row_kernels.py."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor

from opkiln.backends.triton.language import or_zero
from opkiln.backends.triton.row_kernels import Rule, Values, row_sum


@triton.jit
def _gradient(p: Values, own: Values, column: tensor, x: tensor, stats: Values) -> tensor:
    target, grad, count = own[0], own[1], own[2]
    factor = tl.where((target >= 0) & (target < p.length), grad / count, float("nan"))
    dx = tl.exp(x - stats[0]) * (stats[1] * factor) - factor * p.smoothing / p.length
    dx = tl.where(column == target, dx - factor * (1 - p.smoothing), dx)
    return tl.where(target == p.ignore_index, 0, dx)


class CrossEntropy(Rule):
    """The summary is the maximum, the sum of exponentials, the target's logit, a count and gaps."""

    @staticmethod
    @triton.jit
    def summarize(p: Values, own: Values, column: tensor, count: tensor, inputs: Values) -> Values:
        x, inside = inputs[0], column < p.length
        masked = tl.where(inside, x, -float("inf"))
        top = tl.max(masked, 1, keep_dims=True)
        total = row_sum(tl.exp(masked - or_zero(top)))
        picked = row_sum(tl.where(column == own[0], x, 0))
        gaps = tl.zeros_like(top)
        if p.SMOOTHS:
            gaps = row_sum(tl.where(inside, or_zero(top) - x, 0))
        return top, total, picked, count, gaps

    @staticmethod
    @triton.jit
    def merge(a: Values, b: Values) -> Values:
        top = tl.maximum(a[0], b[0])
        total = a[1] * tl.exp(a[0] - or_zero(top)) + b[1] * tl.exp(b[0] - or_zero(top))
        rises = a[3] * (or_zero(top) - or_zero(a[0])) + b[3] * (or_zero(top) - or_zero(b[0]))
        return top, total, a[2] + b[2], a[3] + b[3], a[4] + b[4] + rises

    @staticmethod
    @triton.jit
    def conclude(p: Values, own: Values, summary: Values) -> Values:
        top, total, picked, _count, gaps = summary
        target, counts = own[0], own[0] != p.ignore_index
        loss = tl.where((target >= 0) & (target < p.length), top - picked, float("nan"))
        if p.SMOOTHS:
            loss = (1 - p.smoothing) * loss + p.smoothing * gaps / p.length
        loss = tl.where(counts, loss + tl.log(total), 0)
        return loss, counts.to(top.dtype), tl.where(counts, top, 0), tl.where(counts, 1 / total, 0)

    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        return (_gradient(p, own, column, inputs[0], (summary[0], 1 / summary[1])),)


class CrossEntropyGrad(Rule):
    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        _target, _grad, _count, top, inverse_sum = own
        return (_gradient(p, own, column, inputs[0], (top, inverse_sum)),)


class TotalLoss(Rule):
    @staticmethod
    @triton.jit
    def summarize(p: Values, own: Values, column: tensor, count: tensor, inputs: Values) -> Values:
        return row_sum(inputs[0]), row_sum(inputs[1])

    @staticmethod
    @triton.jit
    def conclude(p: Values, own: Values, summary: Values) -> Values:
        loss, count = summary
        return loss / count if p.AVERAGES else loss, count
