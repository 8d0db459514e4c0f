import pytest
import torch
from helpers import BY_NAME, assert_right, random

FULL = pytest.mark.full


@pytest.mark.parametrize(
    "name", ["softmax", *(pytest.param(n, marks=FULL) for n in ("rms_norm", "layer_norm"))]
)
def test_a_cluster_shares_a_long_row(model, name):
    x = random(3, 70_000, dtype=torch.float32, device="cpu" if model else "cuda")
    weight = x[0].flip(0)
    rest = {"softmax": (-1,), "rms_norm": (weight, 1e-6), "layer_norm": (weight, x[1], 1e-5)}
    assert_right(BY_NAME[name], (x, *rest[name]), "cluster", backend="cuda")
