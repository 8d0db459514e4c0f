"""The product that adds to its result, through its one user."""

import pytest
import torch
from helpers import BY_NAME, random

from opkiln.dispatch.direct import forget_plans
from opkiln.dispatch.planning import recording
from opkiln.ops.linear_cross_entropy import chunks, variants
from opkiln.ops.matmul.cuda import hopper
from opkiln.ops.matmul.cuda.tiling import Tiling
from opkiln.workbench.verify import oracle

OP, FULL = BY_NAME["linear_cross_entropy"], pytest.mark.full


@pytest.mark.parametrize(
    "dtype, tiling",
    [
        (torch.bfloat16, Tiling(2, 144, 1)),
        pytest.param(torch.float16, Tiling(2, 128, 2, transposed=1), marks=FULL),
    ],
)
def test_it_gives_the_bits_of_a_separate_sum(model, monkeypatch, dtype, tiling):
    device = "cpu" if model else "cuda"
    monkeypatch.setattr(variants, "_rows_of_a_chunk", lambda call: 64)
    monkeypatch.setattr(hopper, "quickest", lambda *_: tiling)
    x, weight = (random(n, 200, dtype=dtype, device=device) for n in (104, 328))
    arguments = (x, weight / 16, torch.arange(104, device=device) * 3, None, -100, "mean", 0.0)

    def ours(*values):
        return OP.public(*values, backend="cuda")

    def dweight():
        forget_plans()
        with recording() as planned:
            found = oracle.backward_of(OP, ours, arguments, [torch.ones((), device=device)])()
        steps = [step for each in planned for step in each.plan.steps]
        return found[1], any("AddedByTma" in step.source.entry for step in steps)

    together, has_added = dweight()
    monkeypatch.setattr(chunks, "adding", lambda call: None)
    apart, has_added_again = dweight()
    assert has_added and not has_added_again
    assert apart.any() and torch.equal(together, apart)
