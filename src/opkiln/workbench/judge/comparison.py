"""Compare a solution's outputs with the reference: whole, or as far as a CPU can."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from opkiln.core.signature import Arguments
from opkiln.workbench.judge.budget import Extent, reference_fits
from opkiln.workbench.judge.child import CallOptions
from opkiln.workbench.judge.diagnosis import Miss
from opkiln.workbench.judge.memory import is_blank
from opkiln.workbench.judge.problem import Problem, ProblemCase, call
from opkiln.workbench.verify.accuracy import as_bits, mismatch
from opkiln.workbench.verify.guards import POISON

_ROWS = 4
_UNCHECKED = "its launches were checked, but not its values"


@dataclass(frozen=True)
class Comparison:
    wrong: str | None = None  # the first wrong element
    miss: Miss | None = None
    is_within_site_tolerance: bool = False  # It is wrong only by the accuracy rule.
    left_out: str | None = None  # This says what was checked, if not all was.


def compare(
    problem: Problem, case: ProblemCase, arguments: Arguments, got: Sequence[Tensor], by_site: bool
) -> Comparison:
    strict = problem.expected(case, arguments, got[0])

    def first_wrong(is_loose: bool) -> Comparison:
        for at, result, expected in zip(problem.written, got, strict, strict=True):
            expected = expected.loosened(*problem.site_tolerance) if is_loose else expected
            if wrong := mismatch(result, expected):
                name = f"{problem.names[at]}: " if len(got) > 1 else ""
                return Comparison(name + wrong, Miss(arguments, result, expected, at))
        return Comparison()

    found = first_wrong(by_site)
    is_close = bool(found.wrong) and not by_site and not first_wrong(True).wrong
    return replace(found, is_within_site_tolerance=is_close)


def compare_in_part(
    problem: Problem,
    case: ProblemCase,
    arguments: Arguments,
    got: Sequence[Tensor],
    options: CallOptions,
    extent: Extent,
) -> Comparison:
    """Check what sampled blocks wrote, or some rows of a result whose reference is too costly."""
    if extent == "stopped":
        return Comparison(left_out="it is too much work to simulate, so only its start was checked")
    result, position = got[0], problem.written[0]
    blank = is_blank(result, arguments[position], fill := options.fill(problem))
    shows_gaps = extent == "whole" and result.is_floating_point() and fill == POISON
    if shows_gaps and (count := int(blank.count_nonzero())):
        return Comparison(f"{count} of {result.numel()} elements are unwritten")
    # The host may have zeroed what no block has written yet.
    written = ~blank & (as_bits(result) != 0) if extent == "sampled" else torch.ones_like(blank)
    if len(got) == 1 and extent == "sampled" and reference_fits(problem, arguments):
        found = _compare_written(problem, case, arguments, result, written, options)
        return replace(found, left_out="only sampled blocks were run and checked")
    rows = written.view(len(result), -1).any(1).nonzero().flatten()
    if not problem.row or not len(rows):
        return Comparison(left_out=_UNCHECKED)
    for at in rows[torch.linspace(0, len(rows) - 1, _ROWS).long()].unique().tolist():
        named, one = problem.by_name(arguments), slice(at, at + 1)
        named |= {
            **call(problem.row, {**named, "at": at}),
            problem.outputs: arguments[position][one],
        }
        found = _compare_written(
            problem, case, tuple(named.values()), result[one], written[one], options
        )
        if found.wrong:
            return replace(found, wrong=f"in row {at}, {found.wrong}")
    return Comparison(left_out="only sampled rows of the result were checked")


def _compare_written(
    problem: Problem,
    case: ProblemCase,
    arguments: Arguments,
    result: Tensor,
    written: Tensor,
    options: CallOptions,
) -> Comparison:
    index = written.flatten().nonzero().flatten()
    strict = problem.expected(case, arguments, result)[0].flattened().at(index)
    picked = as_bits(result).flatten()[index].view(result.dtype)
    loose = mismatch(picked, strict.loosened(*problem.site_tolerance))
    wrong = loose if options.site_tolerance else mismatch(picked, strict)
    return Comparison(
        wrong and f"of those that were checked, {wrong}", None, bool(wrong) and not loose
    )
