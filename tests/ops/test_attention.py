"""Attention at sizes and values that the contract's cases do not reach."""

import importlib
import math
import re

import pytest
import torch
from helpers import BY_NAME, assert_large_scores_are_right, assert_right, qkv, random
from plans import launches, plans_of

import opkiln as ok
from opkiln.ops.attention import PLAIN

ATTENTION = BY_NAME["attention"]
FULL = pytest.mark.full


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def check(request):
    backend = "cpu" if request.param == "cpu" else "cuda"
    device = "cuda" if request.param == "cuda" else "cpu"

    def check(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
        tensors = (x if x is None else x.to(device) for x in (q, k, v, mask))
        arguments = (*tensors, is_causal, scale, enable_gqa)
        assert_right(ATTENTION, arguments, backend=backend)

    return check


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=FULL)])
@pytest.mark.parametrize(
    "size", [128, *(pytest.param(n, marks=FULL) for n in (1, 64, 80, 191, 256))]
)
def test_head_sizes(check, size, dtype):
    check(*qkv((), 67, 70, size, dtype), is_causal=True)


@FULL
def test_enough_heads_for_tall_tiles(check):
    check(*qkv((132,), 100, 70, 16, torch.float16), is_causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=FULL)])
def test_decoding_where_padding_hides_whole_shares_of_the_keys(check, dtype):
    q, k, v = qkv((3, 2), 1, 1100, 32, dtype)
    keep = torch.arange(1100) >= torch.tensor([0, 700, 1100]).view(3, 1, 1, 1)
    check(q.repeat(1, 3, 1, 1).cumsum(1), k, v, keep, enable_gqa=True)


@FULL
def test_rows_that_a_models_lowest_number_masks_wholly_are_means(check):
    q, k, v = qkv((), 35, 37, 8)
    mask = torch.zeros(35, 37).masked_fill(torch.ones(35, 37).triu(-1) > 0, torch.finfo().min)
    assert torch.allclose(ok.attention(q, k, v, mask)[0], v.mean(0), atol=1e-6)
    check(q, k, v, mask)


def test_scores_far_below_zero(check):
    q, k, v = qkv((), 20, 37, 8)
    q[:, 0], k[:, 0] = 512, -513
    check(q.round(), k.round(), v, scale=1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("sizes", [((2, 8), 1500, 1700, 128), ((65539, 1), 1, 2, 8)])
def test_large_on_a_gpu(sizes, is_causal, dtype):
    assert_right(ATTENTION, (*(x.cuda() for x in qkv(*sizes, dtype)), None, is_causal, None, False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float32, marks=FULL)])
def test_the_gradient_repeats_when_pytorch_is_deterministic(device, dtype):
    heads, length = ((2, 8), 2000) if device.type == "cuda" else ((), 70)
    leaves = [x.to(device).requires_grad_() for x in qkv(heads, length, length, 64, dtype)]
    y = ok.attention(*leaves, backend="cuda")
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (torch.autograd.grad(y, leaves, y, retain_graph=True) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


def planned(shape, dtype, arch, queries=None):
    k = torch.empty(shape, dtype=dtype, device="meta")
    return plans_of(ATTENTION, (k[..., :queries, :], k, k, None, False, None, False), arch)


@pytest.mark.parametrize("arch, kibibytes", [(75, 64), (80, 163), (89, 99), (90, 227), (120, 99)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_largest_head_fits_shared_memory(dtype, arch, kibibytes):
    for queries in (1, None):
        steps = launches(planned((16, 4096, 256), dtype, arch, queries))
        assert 0 < max(step.shared_bytes for step in steps) <= kibibytes << 10


def test_scratch_is_linear_in_the_length():
    short, long = (
        sum(sum(plan.scratch) for plan in planned((16, length, 128), torch.bfloat16, 90))
        for length in (8192, 81920)
    )
    assert long == 10 * short == 16 * 81920 * (3 + 128) * 4  # three statistics and dq, in float32


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ok.attention(x, x[:3], x[:3]), "4 heads, which is no multiple of the 3"),
        (lambda x: ok.attention(x, x[:2], x[:2]), "pass enable_gqa=True"),
        (lambda x: ok.attention(x, x[..., :4], x), "q and k must have the same head size"),
        (lambda x: ok.attention(x, x, x[:, :2]), "k and v must have the same length"),
        (lambda x: ok.attention(x, x, x.half()), "must match outside autocast"),
        (lambda x: ok.attention(x, x, x, x), "(4, 5, 8) does not broadcast to the scores' shape"),
        (lambda x: ok.attention(x, x, x, x[..., :5].int()), "attn_mask has dtype int32"),
        (lambda x: ok.attention(x, x, x, x[..., :5], is_causal=True), "exclude each other"),
        (lambda x: ok.attention(*[x.repeat(1, 1, 33)] * 3), "head sizes must be from 1 to 256"),
        (lambda x: ok.attention(x, x, x, scale="1"), "scale must be a number, got str"),
        (lambda x: ok.attention(x, x, x, dropout_p=1.5), "dropout_p must be from 0 to 1"),
        (lambda x: ok.attention(x, x, x, dropout_p=math.nan), "dropout_p must be from 0 to 1"),
        (lambda x: ok.attention(x, x, x, window=(3, -2)), "window must be (left, right)"),
        (lambda x: ok.attention(x, x, x, window=3), "window must be"),
        (lambda x: ok.attention(x, x, x, key_lengths=x[:, 0, 0]), "key_lengths has dtype float32"),
        (lambda x: ok.attention(x, x, x, key_lengths=torch.arange(3)), "key_lengths must"),
        (lambda x: ok.attention(x, x, x, key_lengths=[5] * 4), "key_lengths must be a torch.Te"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ok.OpkilnError, match=re.escape(message)):
        call(random(4, 5, 8))


@pytest.mark.parametrize(
    "backend, variant, dtype, queries",
    [
        ("cuda", "mma", torch.bfloat16, 40),
        ("triton", None, torch.bfloat16, 40),
        pytest.param("cuda", "mma", torch.float16, 40, marks=FULL),
        pytest.param("cuda", "tf32x3", torch.float32, 40, marks=FULL),
        pytest.param("cuda", "tiled", torch.float16, 40, marks=FULL),
        pytest.param("cuda", "naive", torch.float32, 5, marks=FULL),
        pytest.param("cuda", None, torch.bfloat16, 3, marks=FULL),
        pytest.param("cuda", None, torch.float32, 3, marks=FULL),
        pytest.param("triton", None, torch.float16, 40, marks=FULL),
        pytest.param("triton", None, torch.float32, 40, marks=FULL),
        pytest.param(None, None, torch.float32, 40, marks=FULL),
        pytest.param(None, None, torch.bfloat16, 3, marks=FULL),
    ],
)
def test_large_scores(device, backend, variant, dtype, queries):
    assert_large_scores_are_right(dtype, device, queries, backend=backend, variant=variant)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("queries, keys", [(6, 6), (4, 9), (1, 9), (9, 4)])
@pytest.mark.parametrize("corner", ["upper_left", "lower_right"])
def test_pytorchs_causal_biases(device, corner, queries, keys):
    bias = getattr(importlib.import_module("torch.nn.attention.bias"), f"causal_{corner}")
    q, k, v = (x.to(device) for x in qkv((1, 2), queries, keys, 24))
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device)
    seen = seen.tril(0 if corner == "upper_left" else keys - queries)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen).nan_to_num()
    torch.testing.assert_close(ok.attention(q, k, v, bias(queries, keys)), expected)
    with pytest.raises(ok.OpkilnError, match="CausalBias is for lengths"):
        ok.attention(q, k, v, bias(queries, keys + 1))
    with pytest.raises((ok.OpkilnError, NotImplementedError)):
        torch.ops.opkiln.attention(q, k, v, bias(queries, keys).to(device), False, None, False)


def test_few_queries_that_train_are_scored_as_their_gradient_scores_them():
    arguments = (*qkv((2,), 3, 150, 64, torch.bfloat16), None, False, None, False)
    plans = (plans_of(each, arguments, 80, backward=False) for each in PLAIN[:2])
    assert [plan.variant for (plan,) in plans] == ["sliced", "decode"]
