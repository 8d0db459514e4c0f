"""The plan of linear_cross_entropy and its gradient, which is the same on every backend.

For each chunk of rows:

    logits = x weight^T + bias
    d = (softmax(logits) - one-hot) * factor     in place, by the kernel that finds the losses
    dx = d weight
    dweight += d^T x
    dbias += the sum of d's rows
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from opkiln.backends.indexing import INDEX64, ceil_div
from opkiln.backends.rows import Rows, View
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.contract import Operator
from opkiln.core.dtypes import widened
from opkiln.core.tensors import dense
from opkiln.ops.common.nesting import Nesting
from opkiln.ops.common.rows import RowLoop, Rule
from opkiln.ops.copy import COPY
from opkiln.ops.cross_entropy import loops, on_cache_lines
from opkiln.ops.cross_entropy.loops import Labels
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.cuda import adding
from opkiln.ops.reduce import SUM

_FOLDER = Path(__file__).parent
_SUM = Rule(_FOLDER, "SumOfTerms", summarizes=False)
_COMPENSATED_SUM = Rule(_FOLDER, "CompensatedSum", summarizes=False)
_COUNT = Rule(_FOLDER, "CountTargets", maps=False)
_VECTOR, _TILE = 8, 256


def _sum(out: View, terms: list[View]) -> RowLoop:
    """Give the sum of one to three terms."""
    padded = [*terms, *[View.absent(out.info.dtype)] * (3 - len(terms))]
    return RowLoop(_SUM, Rows.over([out], padded))


def _pieces(total: int, most: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the size of as few pieces as can be, which are about equal."""
    size, first = ceil_div(total, max(1, int(ceil_div(total, most)))), 0
    size = min(most, ceil_div(size, _TILE) * _TILE)
    while first < total:
        yield first, min(size, total - first)
        first += size


class Chunks:
    """Adds the steps of one call to a plan. `add` is the backend's way to add a row loop."""

    def __init__(self, plan: PlanBuilder, add: Callable[[Any, RowLoop], None]) -> None:
        self.plan, self.call, self.nested = plan, plan.call, Nesting(plan)
        self.add = lambda loop: add(plan, loop)
        self.weight, self.bias = View.of(plan.call, "weight"), View.of(plan.call, "bias")
        self.dtype, self.rows = self.weight.info.dtype, plan.call.tensor("target").numel
        self.x = self.nested.as_rows("x", trailing=1)
        self.labels = replace(Labels.of(plan.call), target=self.nested.as_rows("target"))

    def build(self, most_rows: int, most_columns: int) -> None:
        call, reduction = self.call, self.call.option("reduction")
        classes, wide = self.weight.info.shape[0], widened(self.dtype)
        if call.target.backend == "cpu":
            loops.check_targets(self.plan, self.labels, classes)
        loss, counted = (View.scratch(self.plan, (self.rows,), wide) for _ in range(2))
        has_gradients = any(is_wanted(call, name) for name in ("dx", "dweight", "dbias"))
        if has_gradients:
            grad, count = self._incoming_gradient(), self._count(reduction)

        for number, (first, size) in enumerate(_pieces(self.rows, most_rows)):
            x = self._from_start("chunk", self.x.narrow(first, size))
            labels = self.labels.narrow(first, size)
            logits = self._logits(x)
            results = loss.narrow(first, size), counted.narrow(first, size)
            if has_gradients:
                factor = grad.narrow(first, size), count
                self.add(loops.losses_and_gradient(logits, labels, *factor, *results))
                self._of_x(logits, first)
                self._of_parameters(logits, x, number, first + size == self.rows, most_columns)
            else:
                self.add(loops.losses(logits, labels, *results, View.absent(wide)))

        for name in ("dweight", "dbias"):
            if not self.rows and is_wanted(call, name):
                self.plan.zero(call.slot(name))
        if is_wanted(call, "out") and reduction == "none":
            each = loss._replace(info=dense(call.tensor("out").shape, wide))
            self.nested.run(COPY, View.of(call, "out"), [each])
        elif is_wanted(call, "out"):
            self.add(loops.total(loss, counted, View.of(call, "out"), View.absent(wide), reduction))

    def _logits(self, x: View) -> View:
        """Rows are padded to whole cache lines, so the products can read them where they lie."""
        rows, classes = x.info.shape[0], self.weight.info.shape[0]
        logits = self.nested.room("logits", on_cache_lines((rows, classes), self.dtype))
        # A 16-bit product stores faster in whole vectors, so the last few classes get their own.
        whole = classes - classes % _VECTOR if self.dtype.itemsize == 2 else classes
        for first, size in ((0, whole), (whole, classes - whole)):
            bias = self.bias.narrow(first, size) if self.call.has("bias") else self.bias
            layer = [x, self.weight.narrow(first, size), bias]
            self._run(LINEAR, logits.narrow(first, size, dim=1), layer, None)
        return logits

    def _of_x(self, d: View, first: int) -> None:
        if not is_wanted(self.call, "dx"):
            return
        dx = View(self.call.slot("dx"), dense(self.x.info.shape, self.dtype))
        self._run(MATMUL, dx.narrow(first, d.info.shape[0]), [d, self.weight])

    def _of_parameters(self, d: View, x: View, number: int, is_last: bool, most: int) -> None:
        """The first chunk writes the gradients, and later ones add to them."""
        if is_wanted(self.call, "dweight"):
            self._of_weight(d, x, number, is_last, most)
        if is_wanted(self.call, "dbias"):
            total = View.of(self.call, "dbias")
            term = self._room("term", total) if number else total
            self.nested.run(SUM, term, [d], (0,), False)
            self._accumulate(total, term, 0, number, is_last)

    def _of_weight(self, d: View, x: View, number: int, is_last: bool, most: int) -> None:
        """A term is added `most` columns at a time, so that it needs little memory.

        A sum of only two terms needs no compensation, so there the product may add by itself.
        """
        total, width = View.of(self.call, "dweight"), x.info.shape[1]
        is_second_of_two = number == 1 and is_last
        if is_second_of_two and self.nested.attempt(MATMUL, adding, total, [d.transposed(), x]):
            return
        for first, size in _pieces(width, most if number else width):
            own = total.narrow(first, size, dim=1)
            term = self._room("term", own) if number else own
            self._run(MATMUL, term, [d.transposed(), x.narrow(first, size, dim=1)])
            self._accumulate(total, term, first, number, is_last)

    def _accumulate(self, total: View, term: View, first: int, number: int, is_last: bool) -> None:
        """Add chunk `number`'s term to the total's columns from `first` on.

        A 16-bit total has a twin that keeps what its rounding lost; see CompensatedSum.
        """
        if number == 0:
            return
        is_narrow, size = self.dtype.itemsize == 2, term.info.shape[-1]
        own = total.narrow(first, size, dim=-1)
        terms = [term, own]
        if is_narrow and (number > 1 or not is_last):
            lost = self._room(("lost", total.slot), total).narrow(first, size, dim=-1)
            terms.append(lost if number > 1 else View.absent(self.dtype))
            if not is_last:
                return self.add(RowLoop(_COMPENSATED_SUM, Rows.over([own, lost], terms)))
        self.add(_sum(own, terms))

    def _incoming_gradient(self) -> View:
        """Return a factor for each row. In the forward pass it is absent, and reads as 1."""
        if self.call.has("grad") and self.call.option("reduction") == "none":
            return self.nested.as_rows("grad")
        grad = View.of(self.call, "grad", default=1)
        return grad._replace(info=replace(grad.info, shape=(self.rows,), strides=(0,)))

    def _count(self, reduction: str) -> View:
        """Return what the sum of the losses is divided by."""
        if reduction != "mean":
            return View.absent(self.dtype, 1)
        count = View.scratch(self.plan, (), torch.int64)
        rows = Rows.over([], [self.labels.target], row_outputs=[count])
        self.add(RowLoop(_COUNT, rows, {"ignore_index": INDEX64(self.labels.ignore_index)}))
        return count

    def _run(self, op: Operator, out: View, inputs: list[View], *options: Any) -> None:
        """Add a nested call on parts of tensors."""
        if not out.info.numel:
            return
        inputs = [self._from_start(("input", at), part) for at, part in enumerate(inputs)]
        result = self._room("term", out) if out.start else out
        self.nested.run(op, result, inputs, *options)
        if out.start:
            self.add(_sum(out, [result]))

    def _from_start(self, name: Any, part: View) -> View:
        """A nested call takes only what starts its slot, so any other part is copied."""
        if not part.start:
            return part
        copy = self._room(name, part)
        self.add(_sum(copy, [part]))
        return copy

    def _room(self, name: Any, like: View) -> View:
        return self.nested.room(name, dense(like.info.shape, like.info.dtype))


def is_wanted(call: Call, output: str) -> bool:
    return call.has(output) and call.tensor(output).numel > 0
