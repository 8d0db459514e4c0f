import pytest
import torch
from helpers import BY_NAME, assert_right, random


@pytest.mark.parametrize("name", ["softmax", pytest.param("rms_norm", marks=pytest.mark.full)])
def test_a_cluster_shares_a_long_row(model, name):
    x = random(3, 70_000, dtype=torch.float32, device="cpu" if model else "cuda")
    rest = (-1,) if name == "softmax" else (x[0].flip(0), 1e-6)
    assert_right(BY_NAME[name], (x, *rest), "cluster", backend="cuda")
