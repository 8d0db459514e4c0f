"""The twins of the rules in rules.h, for the kernels in backends/triton/row_kernels.py."""
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language import tensor

from opkiln.backends.triton.row_kernels import Rule, Values, row_sum


class Scaled(Rule):
    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        return (inputs[0] * own[0],)


class SumOfTerms(Rule):
    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        a, b, c = inputs
        return (a + (b + c),)


class CompensatedSum(Rule):
    @staticmethod
    @triton.jit
    def map(p: Values, own: Values, column: tensor, inputs: Values, summary: Values) -> Values:
        term, old_total, old_lost = inputs
        exact = term + (old_total + old_lost)
        total = exact.to(p.outputs[0].data.dtype.element_ty).to(p.WIDE)
        return total, tl.where(tl.abs(total) < float("inf"), exact - total, 0)


class CountTargets(Rule):
    @staticmethod
    @triton.jit
    def summarize(p: Values, own: Values, column: tensor, count: tensor, inputs: Values) -> Values:
        return (row_sum(((inputs[0] != p.ignore_index) & (column < p.length)).to(p.WIDE)),)

    @staticmethod
    @triton.jit
    def conclude(p: Values, own: Values, summary: Values) -> Values:
        return summary
