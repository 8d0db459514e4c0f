"""Say what a wrong result looks like."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opkiln.core.signature import Arguments
from opkiln.workbench.judge.memory import is_blank
from opkiln.workbench.judge.problem import Problem, call
from opkiln.workbench.verify.accuracy import Expected, in_float64, wrong_elements
from opkiln.workbench.verify.guards import POISON

# A result matches a mistake's within this relative error, or within 2e-5 for other dtypes.
_ROUNDING = {torch.float16: 2e-3}


class Miss(NamedTuple):
    """One wrong result."""

    arguments: Arguments
    got: Tensor  # This is the first output that is wrong.
    expected: Expected
    position: int  # that output's place among the arguments


def known_mistake(problem: Problem, misses: Sequence[Miss]) -> str | None:
    """Describe a known mistake of this problem that explains every miss, if there is one."""
    for text, mistake in problem.mistakes.items():
        verdicts = [_follows(problem, miss, mistake) for miss in misses]
        if False not in verdicts and True in verdicts:
            return text
    return None


def _follows(problem: Problem, miss: Miss, mistake: Callable[..., Tensor]) -> bool | None:
    """Tell whether a result is what the mistake would give; None if it cannot be told here."""
    wide = tuple(in_float64(x) if isinstance(x, Tensor) else x for x in miss.arguments)
    predicted = call(mistake, problem.by_name(wide)).double().flatten()
    got = miss.got.double().flatten()
    known = ~predicted.isnan()
    if not (known & wrong_elements(miss.got, miss.expected).flatten()).any():
        return None
    rounding = _ROUNDING.get(miss.got.dtype, 2e-5) * miss.got.is_floating_point()
    slack = rounding * predicted[known].abs().max() + 1e-30
    return bool(((got - predicted)[known].abs() <= slack).all())


def overruns_an_argument(problem: Problem, message: str) -> bool:
    """Tell whether an out-of-bounds finding is about one of solve's buffers, and not scratch."""
    return bool(re.search(rf"(-byte|of|beside) ({'|'.join(problem.names)})\b", message))


def pattern(problem: Problem, misses: Sequence[Miss]) -> str | None:
    """Describe the pattern of errors in the smallest miss that shows one.

    Results of up to three elements are a last resort, since a pattern in them may be chance.
    """
    sizeable = [miss for miss in misses if miss.got.numel() > 3] or misses
    return next((text for miss in sizeable for text in _patterns(problem, miss)), None)


def _patterns(problem: Problem, miss: Miss) -> Iterator[str]:
    wrong = wrong_elements(miss.got, miss.expected).flatten()
    got = miss.got.double().flatten()
    expected = (
        miss.expected.value if miss.expected.terms else miss.expected.value.view(miss.got.dtype)
    )
    wanted, total = expected.double().flatten(), len(got)
    first, count = int(wrong.nonzero()[0]), int(wrong.sum())

    def resembles(other: Tensor, where: Tensor | slice = slice(None), share: float = 1e-4) -> bool:
        slack = share * other[where].abs().nan_to_num(posinf=0).max()
        return bool((((got - other).abs() <= slack) | (got == other))[where].all())

    fill = None if problem.in_place else POISON
    untouched = is_blank(miss.got, miss.arguments[miss.position], fill).flatten()
    if not miss.got.is_floating_point() and not problem.in_place and untouched[wrong].all():
        # A solution may well have written these bits itself.
        yield "every wrong element has all of its bits set, as the output did before the call"
    if untouched.all():
        yield "nothing was written to the output"
    if untouched[first:].all():
        yield f"the tail is unwritten, from element {first} of {total}; is the grid large enough?"
    if untouched[wrong].all():
        yield f"{count} of {total} elements are unwritten; check that the indices cover the output"
    if not got[wrong].isfinite().any() and wanted[wrong].isfinite().all():
        yield "they are NaN or infinite: look for an overflow in exp, or a read of unwritten memory"
    if not got.any():
        yield "every element is 0"
    if miss.got.dim() == 2 and resembles(wanted.view(miss.got.shape).T.flatten()):
        yield "the result is transposed"
    if 2 * count > total > 3 and (
        resembles(wanted.roll(1), slice(1, None)) or resembles(wanted.roll(-1), slice(-1))
    ):
        yield "the result is shifted by one element"
    factor = float((got * wanted)[wrong].sum() / wanted[wrong].square().sum())
    if count > 1 and abs(factor - 1) > 2e-3 and resembles(factor * wanted, wrong):
        yield f"the result is off by a factor of {factor:.4g}"
    share = 2e-2 if miss.got.dtype == torch.float16 else 5e-3
    if miss.expected.terms and not miss.expected.is_exact and resembles(wanted, share=share):
        yield (
            "the errors are small, but larger than the dtype's rounding allows: look for a rounded "
            "constant, an approximation, or arithmetic in half or TF32"
        )
    if first > total // 2 >= 16 and count == total - first:
        yield f"only the tail is wrong, from element {first} of {total}"
