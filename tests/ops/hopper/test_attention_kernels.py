import pytest
import torch
from helpers import BY_NAME, assert_large_scores_are_right, assert_right, qkv, random, tuned_to
from plans import launches, plans_of

import opkiln as ok
from opkiln.backends.checking import checking
from opkiln.ops.attention.cuda.hopper import TILINGS
from opkiln.sim.report import Counting, joined

FULL = pytest.mark.full
BF16, F16 = torch.bfloat16, torch.float16


@pytest.fixture
def check(model):
    def check(q, k, v, mask=None, is_causal=False, scale=None, **extended):
        op, tensors, options = (
            BY_NAME["attention"],
            [q, k, v, mask],
            [is_causal, scale, q.dim() > 2],
        )
        if extended:
            op = BY_NAME["attention.extended"]
            tensors += [extended.get("key_lengths"), torch.tensor(12345)]
            options += [extended.get("rate", 0.0), extended.get("window", (-1, -1))]
        arguments = (*(x if x is None or model else x.cuda() for x in tensors), *options)
        variant, kernel = ("bf16x3", "flash") if q.dtype == torch.float32 else ("hopper", "hopper")
        assert_right(op, arguments, variant, backend="cuda")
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
    "size, tiling", [(n, each) for n, all_ in TILINGS.items() for each in all_], ids=str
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
    "size, kind",
    [
        (40, torch.bool),
        *(pytest.param(n, torch.bool, marks=FULL) for n in (96, 128, 256)),
        *(pytest.param(n, BF16, marks=FULL) for n in (32, 64, 128, 192)),
        pytest.param(64, torch.float32, marks=FULL),
    ],
)
def test_a_mask_whose_tiles_are_hidden_clear_and_mixed(check, size, kind):
    """Its rows have an odd length, so they start anywhere."""
    seen = torch.ones(2, 1, 270, 521, dtype=torch.bool).tril(100)
    seen[0, :, :, 128:390], seen[1, :, 130:] = False, False
    seen[1, :, 100:130] = random(30, 521) > 0
    bias = (random(*seen.shape) * (torch.arange(521) > 200)).masked_fill(~seen, -torch.inf)
    check(*qkv((2, 1), 270, 521, size, BF16), seen if kind == torch.bool else bias.to(kind))


@pytest.mark.parametrize("size", [64, *(pytest.param(n, marks=FULL) for n in (24, 128, 256))])
def test_a_window_key_lengths_and_dropout(check, size):
    (q, k, v), lengths = qkv((3, 1), 300, 330, size, BF16), torch.tensor([201, 0, 330])
    k[0, :, 201:] = v[0, :, 201:] = k[1] = v[1] = torch.nan
    check(q, k, v, key_lengths=lengths, window=(90, 20), rate=0.2)


@FULL
@pytest.mark.parametrize(
    "cluster, size, step", [(2, 64, 128), (4, 32, 64), (2, 128, 64), (2, 256, 64)]
)
def test_a_cluster_shares_a_tile_of_keys(check, cluster, size, step):
    q, (_, k, v) = random(3, 300, size, dtype=BF16), qkv((1,), 1, 300, size, BF16)
    with tuned_to(cluster=cluster, step=step):
        check(q, k, v, is_causal=True)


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
        ((q, k, v, q[..., :40:2]), "dense along the keys"),
        ((q[..., 1:], k[..., 1:], v), "start and end on 16 bytes"),
        ((q, k[:, :1].expand(2, 20, 64), v), "not broadcast"),
    ]:
        with pytest.raises(ok.OpkilnError, match=need):
            ok.attention(*arguments, backend="cuda", variant="hopper")


@pytest.mark.parametrize(
    "cluster, queries, keys, size",
    [(4, 3, 150, 64), (8, 8, 40, 80), pytest.param(2, 1, 700, 128, marks=FULL)],
)
def test_a_cluster_shares_the_keys_of_few_queries(model, cluster, queries, keys, size):
    tensors = [x if model else x.cuda() for x in qkv((2,), queries, keys, size, BF16)]
    op, arguments = BY_NAME["attention"], (*tensors, None, False, None, False)
    with tuned_to(cluster=cluster):
        plans = plans_of(op, arguments, 90, "sliced", backward=False)
        assert [each.cluster for each in launches(plans)] == [cluster]
        assert_right(op, arguments, "sliced", backend="cuda")


@FULL
def test_a_survey_accepts_operands_that_threads_have_stored(hopper):
    with checking(Counting.SURVEY) as reports:
        ok.attention(*qkv((), 64, 64, 64), backend="cuda", variant="bf16x3")
    assert joined(reports).series and not joined(reports).errors


@pytest.mark.parametrize("queries", [1, pytest.param(3, marks=FULL)])
def test_large_scores_of_few_queries(model, queries):
    assert_large_scores_are_right(BF16, "cpu" if model else "cuda", queries, backend="cuda")
