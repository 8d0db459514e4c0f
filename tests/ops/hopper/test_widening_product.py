"""The product that stores its float32 sums, through its one user."""

import pytest
import torch
from helpers import random

from opkiln.dispatch import call
from opkiln.ops.matmul.cuda import hopper
from opkiln.ops.matmul.cuda.tiling import Tiling
from opkiln.ops.mixed_linear import GRAD

FULL = pytest.mark.full


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(2, 144, 1),
        Tiling(2, 128, 2, splits=2, transposed=1),
        pytest.param(Tiling(1, 64, 1, transposed=1, residents=2), marks=FULL),
        pytest.param(Tiling(1, 128, 1, splits=2, together=1), marks=FULL),
        pytest.param(Tiling(1, 128, 1, splits=2, transposed=1, together=1), marks=FULL),
    ],
)
def test_the_gradients_of_the_parameters_are_not_rounded(model, monkeypatch, tiling):
    monkeypatch.setattr(hopper, "quickest", lambda *_: tiling)
    dy, x, narrow = (
        random(*shape, device="cpu" if model else "cuda", seed=seed).mul(30).round().bfloat16()
        for seed, shape in enumerate([(520, 136), (520, 200), (136, 200)])
    )
    _, dweight, dbias = call(GRAD, (dy, x, narrow), (), (False, False, True), "cuda", None)
    assert torch.equal(dweight.double(), dy.double().T @ x.double())
    assert torch.equal(dbias.double(), dy.double().sum(0))
    assert not model or model.launched == ["matmul_hopper"]
