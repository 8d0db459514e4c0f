import pytest
import torch
from helpers import BY_NAME, assert_large_scores_are_right, assert_right, qkv, random
from plans import launches, plans_of

import opkiln as ok
from opkiln.ops.attention.cuda.hopper import TILINGS

FULL = pytest.mark.full
BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture
def check(model):
    def check(q, k, v, mask=None, is_causal=False, scale=None):
        tensors = (x if x is None or model else x.cuda() for x in (q, k, v, mask))
        arguments = (*tensors, is_causal, scale, q.dim() > 2)
        variant, kernel = ("bf16x3", "flash") if q.dtype == torch.float32 else ("hopper", "hopper")
        assert_right(BY_NAME["attention"], arguments, variant, backend="cuda")
        gradient = "wide_grad" if max(q.shape[-1], v.shape[-1]) > 128 else "grad"
        kernels = {f"attention_{kernel}", f"attention_{kernel}_{gradient}"}
        assert not model or set(model.launched) == kernels

    return check


@pytest.mark.parametrize(
    "heads, queries, keys, size",
    [
        ((2,), 270, 280, 128),
        pytest.param((2,), 140, 400, 128, marks=FULL),
        pytest.param((2,), 520, 130, 64, marks=FULL),
        pytest.param((), 1030, 300, 40, marks=FULL),
        pytest.param((), 1, 1, 72, marks=FULL),
        pytest.param((2,), 200, 270, 256, marks=FULL),
        pytest.param((), 270, 150, 136, marks=FULL),
    ],
)
def test_causal(check, heads, queries, keys, size):
    check(*qkv(heads, queries, keys, size, BF16), is_causal=True)


@FULL
@pytest.mark.parametrize("sizes", [((), 70, 2060, 128), ((5,), 130, 260, 96), ((), 1030, 270, 64)])
def test_all_keys(check, sizes):
    check(*qkv(*sizes, F16))


@FULL
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "size, tiling", [(n, each) for n, all_ in TILINGS.items() for each in all_]
)
def test_each_tiling(check, model, monkeypatch, size, tiling, is_causal):
    """With more tiles than processors, and a last one that leaves some groups nothing."""
    monkeypatch.setattr("opkiln.ops.attention.cuda.hopper._tiling", lambda call, problem: tiling)
    check(*qkv((2 if model else 100,), 300, 360, size, BF16), is_causal=is_causal)


@FULL
@pytest.mark.parametrize("size", [80, 192])
def test_grouped_heads_in_place_with_a_negative_scale_and_narrower_values(check, size):
    q, k, v = (random(2, 150, n, size, dtype=BF16, seed=n).transpose(1, 2) for n in (4, 2, 2))
    check(q, k, v.flip(2)[..., :24], is_causal=True, scale=-0.1)


@FULL
@pytest.mark.parametrize("size", [64, 128, 256])
def test_key_padding(check, size):
    keep = torch.arange(300) >= torch.tensor([0, 170, 300]).view(3, 1, 1, 1)
    check(*qkv((3, 1), 130, 300, size, BF16), keep)


@pytest.mark.parametrize(
    "sizes", [((2,), 70, 150, 36), pytest.param(((2,), 140, 130, 128), marks=FULL)]
)
def test_float32(check, sizes):
    check(*qkv(*sizes), is_causal=True)


@FULL
def test_float32_with_a_mask_for_each_query(check):
    check(*qkv((), 70, 150, 64), random(70, 150) > -0.5)


@FULL
@pytest.mark.parametrize("dtype, size", [(BF16, 64), (F16, 128), (BF16, 192), (torch.float32, 64)])
def test_large_scores(model, dtype, size):
    assert_large_scores_are_right(dtype, "cpu" if model else "cuda", 70, size, backend="cuda")


def test_the_gradient_gives_way_to_deterministic_algorithms():
    arguments = (*qkv((2,), 20, 20, 64, BF16), None, False, None, False)

    def kernels():
        steps = launches(plans_of(BY_NAME["attention"], arguments, 90, "hopper"))
        return {step.source.entry.partition("<")[0] for step in steps}

    assert "attention_hopper_grad" in kernels()
    torch.use_deterministic_algorithms(True)
    try:
        assert kernels() == {"attention_hopper", "attention_preprocess", "attention_flash_grad"}
    finally:
        torch.use_deterministic_algorithms(False)


def test_what_the_kernels_cannot_take_is_refused(hopper):
    q, k, v = qkv((2,), 20, 20, 64, BF16)
    for arguments, need in [
        ((q, k, v, q[..., :20]), "the same for every query"),
        ((q[..., 1:], k[..., 1:], v), "start and end on 16 bytes"),
        ((q, k[:, :1].expand(2, 20, 64), v), "not broadcast"),
    ]:
        with pytest.raises(ok.OpkilnError, match=need):
            ok.attention(*arguments, backend="cuda", variant="hopper")
