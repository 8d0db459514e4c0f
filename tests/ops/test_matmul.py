"""Products at sizes that the contract's cases are too small to reach."""

import math

import pytest
import torch
from helpers import BY_NAME, assert_right, random, tuned_to
from plans import plans_of

import opkiln as ok
from opkiln.workbench.support.cards import simulating


def operands(m, k, n, layout, dtype, device):
    a = random(m, k, dtype=dtype, device=device)
    b = random(k, n, dtype=dtype, device=device, seed=1)
    return (
        x if how == "n" else x.mT.contiguous().mT for x, how in zip((a, b), layout, strict=True)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", ["nn", "tt"])
@pytest.mark.parametrize("sizes", [(2304, 520, 4096), (2177, 333, 3001), (40, 9000, 200)])
def test_many_tiles_and_splits(sizes, layout, dtype):
    assert_right(BY_NAME["matmul"], tuple(operands(*sizes, layout, dtype, "cuda")))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_large_batches_and_epilogues(dtype):
    a, b = (random(*s, dtype=dtype, device="cuda") for s in ((3, 1, 300, 264), (5, 264, 392)))
    assert_right(BY_NAME["matmul"], (a, b))
    x, weight, bias = (
        random(*s, dtype=dtype, device="cuda") for s in ((4, 700, 256), (1000, 256), (1000,))
    )
    assert_right(BY_NAME["linear"], (x, weight / 16, bias, "gelu"))


@pytest.mark.gpu
def test_rows_that_end_between_vectors_leave_their_neighbours_alone():
    a, b = operands(200, 64, 100, "nn", torch.bfloat16, "cuda")
    whole = a.new_full((200, 128), 7)
    ok.matmul(a, b, out=whole[:, :100])
    assert whole[:, 100:].eq(7).all() and torch.equal(whole[:, :100], ok.matmul(a, b))


def layer(m, k, n, dtype, device, activation=None):
    shapes = enumerate([(m, k), (n, k), (n,)])
    return *(random(*s, dtype=dtype, device=device, seed=seed) for seed, s in shapes), activation


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "height, width, splits", [(8, 8, 1), (16, 32, 2), (32, 16, 1), (32, 32, 4)]
)
def test_sliced_tiles(device, dtype, height, width, splits):
    with tuned_to(height=height, width=width, splits=splits, warps=4):
        arguments = layer(37, 1096, 44, dtype, device, "silu")
        assert_right(BY_NAME["linear"], arguments, "sliced", backend="cuda")


@pytest.mark.full
@pytest.mark.parametrize(
    "variant, height, width, depth",
    [
        *(("mma", *tile) for tile in [(128, 256, 32), (128, 128, 64), (64, 64, 32), (32, 128, 64)]),
        *(("mma_staged", *tile) for tile in [(128, 128, 32), (64, 32, 64), (32, 64, 32)]),
    ],
)
@pytest.mark.parametrize("sizes", [(136, 200, 264), (131, 531, 77)])
def test_mma_tiles(device, variant, height, width, depth, sizes):
    """The gradients bring the other layouts."""
    with tuned_to(height=height, width=width, depth=depth, stages=3):
        arguments = layer(*sizes, torch.float16, device)
        assert_right(BY_NAME["linear"], arguments, variant, backend="cuda")


def test_several_blocks_on_the_cpu():
    assert_right(BY_NAME["matmul"], tuple(operands(530, 300, 600, "nt", torch.float32, "cpu")))


@pytest.mark.gpu
@pytest.mark.parametrize("data", ["signed", "positive", "scaled rows"])
@pytest.mark.parametrize("k", [256, 4096, 65536])
def test_float32_on_tensor_cores_is_as_accurate_as_cublas(k, data):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90")
    a, b = operands(1024, k, 1024, "nn", torch.float32, "cuda")
    if data == "positive":
        a, b = a.abs(), b.abs()
    scale = 2.0 ** (torch.arange(1024, device="cuda")[:, None] % 61 - 30) ** (data == "scaled rows")
    a = a * scale
    exact = a.double() @ b.double()
    products = ok.matmul(a, b, variant="bf16x3"), a @ b
    ours, cublas = (((c - exact) / scale).norm() for c in products)
    assert ours <= cublas


@pytest.mark.gpu
def test_float32_keeps_infinities_and_nan_in_place():
    a, b = operands(1024, 512, 1024, "nn", torch.float32, "cuda")
    a[3, 7], a[700, 0], b[5, 900], a[9, 9] = math.inf, math.nan, -math.inf, 3.4e38
    b[9] = 0.5
    got, expected = ok.matmul(a, b), (a.double() @ b.double()).float()
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-3, equal_nan=True)


def test_an_empty_inner_dimension_gives_zeros_or_the_bias(device):
    x, bias = torch.empty(2, 0, device=device), random(3, device=device)
    assert ok.matmul(x, x.T).tolist() == [[0, 0], [0, 0]]
    nothing = torch.empty(0, 1, device=device).as_strided((8, 0), (0, 0))
    assert ok.matmul(nothing, nothing.T).eq(0).all()
    assert torch.equal(ok.linear(x, x.new_empty(3, 0), bias), bias.expand(2, 3))


def test_autocast_lowers_a_product_and_its_gradients_come_back_wide(device):
    x, weight = (random(*s, device=device).requires_grad_() for s in ((4, 8), (6, 8)))
    with torch.autocast(device.type, torch.bfloat16):
        y = ok.linear(x.bfloat16(), weight)
        torch.testing.assert_close(y, torch.nn.functional.linear(x, weight))
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


@pytest.mark.parametrize("arch, kibibytes", [(75, 64), (80, 163), (86, 99), (89, 99)])
def test_older_cards_get_tensor_cores_in_tiles_that_fit(arch, kibibytes):
    for m in (24, 200, 8192):
        a, b = (torch.empty(s, dtype=torch.half, device="meta") for s in ((m, 512), (512, 8192)))
        (plan,) = plans_of(BY_NAME["matmul"], (a, b), arch, backward=False)
        assert plan.variant == ("mma_staged" if arch == 75 else "mma")
        assert 0 < plan.steps[0].shared_bytes <= kibibytes << 10


@pytest.mark.parametrize("arch", [75, pytest.param(86, marks=pytest.mark.full)])
def test_an_older_card_multiplies_and_attends(arch):
    a, b = random(70, 104, dtype=torch.half), random(104, 72, dtype=torch.half, seed=1)
    with simulating(arch), torch.no_grad():
        torch.testing.assert_close(ok.matmul(a, b, backend="cuda"), (a.float() @ b.float()).half())
        got = ok.attention(a, a, a, scale=0.02, backend="cuda", variant="mma")
    torch.testing.assert_close(got, ok.attention(a, a, a, scale=0.02), atol=2e-3, rtol=0)
