"""Every variant on its contract's cases: what `opkiln check` runs."""

import re

import pytest
import torch
from helpers import OPERATORS

from opkiln.core import registry
from opkiln.core.dtypes import dtype_name
from opkiln.workbench.check import check, subjects
from opkiln.workbench.verify import oracle


def matrix():
    for op in OPERATORS:
        # The operators that share a loop share its conversions, so a few try the 16-bit types.
        narrow = {"add": torch.bfloat16, "silu": torch.float16, "transpose": torch.bfloat16}
        quick = (op.dtypes[0], narrow.get(op.name))
        for dtype in op.dtypes:
            name = f"{op.name}-{dtype_name(dtype)}"
            yield pytest.param(op, dtype, "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)
            marks = [] if dtype in quick else [pytest.mark.full]
            yield pytest.param(op, dtype, "cpu", id=f"{name}-cpu", marks=marks)


@pytest.mark.parametrize("op, dtype, backend", list(matrix()))
def test_every_variant_meets_the_rule(op, dtype, backend, fewer_cases):
    device = torch.empty(0, device=backend).device
    # A variant that refuses some calls might refuse all of a few cases, so it too gets every one.
    thorough = {None, *(each.name for each in registry.variants(op, backend) if each.needs)}
    every = subjects([op], backend, device, [dtype])
    verdicts = list(check([each for each in every if each.variant in thorough], workers=1))
    if backend == "cpu":
        fewer_cases(op)
    rest = [each for each in every if each.variant not in thorough]
    for verdict in (*verdicts, *check(rest, workers=1)):
        assert not verdict.failures, verdict.subject.variant
        if verdict.subject.variant is None:
            assert verdict.passed and not verdict.skipped
            # Only on a GPU does PyTorch refuse some of the cases, and only attention's.
            assert not verdict.not_compared or (op.base, backend) == ("attention", "cuda")
        else:
            assert verdict.passed or re.search("needs (sm_|one of)", verdict.skip_reason)


def test_an_operator_on_booleans_has_an_exact_oracle():
    flags = torch.tensor([True, False])
    (expected,) = oracle.expected_outputs(registry.operators("add")[0], (flags, ~flags))
    assert expected.value.tolist() == [True, True] and expected.terms is None
