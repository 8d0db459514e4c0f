"""Every problem accepts a solution that was written apart from its reference, and no wrong one."""

import math

import numpy
import pytest
import torch
from workbench.judge.independent import SOLUTIONS

from opkiln.workbench.judge import folder, problems
from opkiln.workbench.judge.comparison import compare
from opkiln.workbench.judge.diagnosis import known_mistake
from opkiln.workbench.judge.problem import call
from opkiln.workbench.user_code.loading.signatures import parameters_of
from opkiln.workbench.verify.accuracy import in_float64, mismatch

every_problem = pytest.mark.parametrize("problem", problems.PROBLEMS, ids=lambda each: each.name)


def complaint(problem, cases, slip):
    calls = []
    for case in cases:
        arguments = problem.arguments(case)
        arrays = [x.numpy().copy() if torch.is_tensor(x) else x for x in arguments]
        with numpy.errstate(all="ignore"):
            SOLUTIONS[problem.name](slip, *arrays)
        got = [torch.from_numpy(arrays[at]) for at in problem.written]
        if wrong := compare(problem, case, arguments, got, by_site=False).wrong:
            return f"{problem.label(case, arguments)}: {wrong}"
        calls.append(problem.by_name(tuple(arrays)) if problem.across else {})
    return problem.across and problem.across(
        [{k: numpy.squeeze(v) for k, v in c.items()} for c in calls]
    )


@every_problem
def test_a_right_solution_passes_and_a_slip_fails(problem):
    cases = [case for case in problem.cases()[:-1] if math.prod(case.size) < 10**6]
    assert complaint(problem, cases, slip=False) is None
    assert complaint(problem, cases, slip=True)


@every_problem
def test_zeros_a_constant_and_a_slight_excess_fail(problem):
    case = problem.cases()[len(problem.sizes) // 2]
    arguments = problem.arguments(case)
    for expected in problem.expected(case, arguments):
        right = expected.value.to(expected.dtype)
        wrong = [torch.zeros_like(right), torch.ones_like(right)] * (not problem.across)
        if right.is_floating_point():
            wrong.append(right * (1.05 if right.dtype == torch.float16 else 1.01))
        assert mismatch(right, expected) is None
        assert all(mismatch(each, expected) for each in wrong)


@every_problem
def test_the_record_agrees_with_itself(problem):
    case = problem.cases()[len(problem.sizes) // 2]
    arguments = problem.arguments(case)
    for parameter, x in zip(parameters_of(problem.declaration), arguments, strict=True):
        if not parameter.pointer:
            assert type(x) is (float if parameter.dtype.is_floating_point else int)
        elif x is not None:
            assert x.dtype == parameter.dtype
    named, whole = problem.by_name(arguments), problem.expected(case, arguments)[0].value
    assert call(problem.work, named) >= 0
    # This is the call that is timed as PyTorch's solution.
    assert problem.answer(named)[0].numel() == whole.numel()
    if problem.row:
        at = len(whole) - 1
        named |= call(problem.row, {**named, "at": at})
        named[problem.outputs] = named[problem.outputs][at:]
        torch.testing.assert_close(
            problem.expected(case, tuple(named.values()))[0].value, whole[at:]
        )
    for language in problem.languages:
        assert "solve(" in folder.starter(problem, language)


@pytest.mark.parametrize(
    "problem", [p for p in problems.PROBLEMS if p.mistakes], ids=lambda p: p.name
)
def test_each_known_mistake_is_told_from_the_others(problem):
    for text, mistake in problem.mistakes.items():
        misses = []
        for case in problem.cases()[: len(problem.sizes) // 2 + 6]:
            arguments = problem.arguments(case)
            named, output = problem.by_name(arguments), arguments[problem.written[0]]
            wide = {name: in_float64(x) if torch.is_tensor(x) else x for name, x in named.items()}
            got = call(mistake, wide).reshape(output.shape).to(output.dtype)
            misses.append(compare(problem, case, arguments, [got], by_site=False).miss)
        assert known_mistake(problem, list(filter(None, misses))[:5]) == text


@pytest.mark.parametrize(
    "name, ours",
    [
        ("8_matrix_addition", "matrix-add"),
        ("9_1d_convolution", "conv1d"),
        ("42_2d_max_pooling", "max-pool-2d"),
        ("22_gemm", "gemm-fp16"),
        ("53_casual_attention", "causal-attention"),
        ("39_Fast_Fourier_transform", "fast-fourier-transform"),
        ("medium-2D subarray sum", "2d-subarray-sum"),
        ("Parallel Reverse Scan (GAE)", "gae-reverse-scan"),
    ],
)
def test_the_sites_names_find_their_problems(name, ours):
    assert problems.named(name).name == ours


def test_no_name_stands_for_two_problems():
    for problem in problems.PROBLEMS:
        assert all(problems.named(name) is problem for name in problem.aliases.split())
