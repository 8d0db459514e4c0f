"""The twins of the rules in rules.h, for the kernels in backends/triton/row_kernels.py."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor

from opkiln.backends.triton.row_kernels import Rule, Values, row_sum


class RmsNorm(Rule):
    @staticmethod
    @triton.jit
    def summarize(p: Values, own: Values, column: tensor, count: tensor, inputs: Values) -> Values:
        return (row_sum(inputs[0] * inputs[0]),)

    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        x, w = inputs
        return (x * (1 / tl.sqrt(summary[0] / p.length + p.eps)) * w,)


class RmsNormGrad(Rule):
    @staticmethod
    @triton.jit
    def summarize(p: Values, own: Values, column: tensor, count: tensor, inputs: Values) -> Values:
        x, w, g = inputs
        return row_sum(x * x), row_sum(g * w * x)

    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        x, w, g = inputs
        squares, dot = summary
        r = 1 / tl.sqrt(squares / p.length + p.eps)
        return r * (g * w - x * r * (dot * r / p.length)), g * (x * r)
