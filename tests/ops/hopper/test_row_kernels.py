import pytest
import torch
from helpers import BY_NAME, assert_right, random

from opkiln.ops.common.rows import cuda_launches

FULL = pytest.mark.full


@pytest.mark.parametrize(
    "name", ["softmax", *(pytest.param(n, marks=FULL) for n in ("rms_norm", "layer_norm"))]
)
def test_a_cluster_shares_a_long_row(model, name):
    x = random(3, 70_000, dtype=torch.float32, device="cpu" if model else "cuda")
    weight = x[0].flip(0)
    rest = {"softmax": (-1,), "rms_norm": (weight, 1e-6), "layer_norm": (weight, x[1], 1e-5)}
    assert_right(BY_NAME[name], (x, *rest[name]), "cluster", backend="cuda")


@FULL
@pytest.mark.parametrize("shape", [(9, 8200), (43, 4107)])
def test_a_cluster_stays_for_many_rows_to_sum_the_columns(model, shape):
    x = random(*shape, dtype=torch.float32, device="cpu" if model else "cuda")
    assert_right(BY_NAME["layer_norm"], (x, x[0], x[1], 1e-5), "cluster", backend="cuda")


@FULL
def test_a_cluster_turns_logits_into_their_gradient_in_place(model):
    device = "cpu" if model else "cuda"
    x, weight = (random(n, 8, dtype=torch.bfloat16, device=device) for n in (4, 20_001))
    target = torch.tensor([0, -100, 20_000, 9000], device=device)
    arguments = (x, weight, target, None, -100, "mean", 0.1)
    assert_right(BY_NAME["linear_cross_entropy"], arguments, backend="cuda")


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=FULL)])
def test_long_ragged_rows_read_their_parameters_at_every_offset(model, monkeypatch, dtype):
    monkeypatch.setattr(cuda_launches, "_FEW_VECTORS", 0)
    x = random(9, 4099, dtype=dtype, device="cpu" if model else "cuda")
    for bias in (x[1], x[:2].flatten()[::2]):
        arguments = (x, x[0].clone(), bias, 1e-5)
        assert_right(BY_NAME["layer_norm"], arguments, "block", backend="cuda")
