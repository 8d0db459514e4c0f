import pytest
import torch
from helpers import BY_NAME, assert_right, random, tuned_to

import opkiln as ok
from opkiln.backends.cuda.compiler import text_of
from opkiln.dispatch import planning
from opkiln.ops.matmul.cuda.tiling import WIDTHS, Tiling

FULL = pytest.mark.full
BF16 = torch.bfloat16


@FULL
@pytest.mark.parametrize(
    "dtype, variant", [(BF16, "hopper"), (BF16, "wgmma"), (torch.float32, "bf16x3")]
)
def test_each_variant(hopper, dtype, variant):
    a, b = random(60, 200, dtype=dtype), random(200, 136, dtype=dtype, seed=1)
    assert_right(BY_NAME["matmul"], (a, b), variant, backend="cuda")
    assert set(hopper.launched) == {f"matmul_{variant}"}


def test_a_cluster_shares_its_loads(hopper, monkeypatch):
    tiling = Tiling(2, 128, cluster=2)
    monkeypatch.setattr("opkiln.ops.matmul.cuda.hopper.quickest", lambda *_: tiling)
    a, b = random(300, 200, dtype=BF16), random(200, 264, dtype=BF16, seed=1)
    torch.testing.assert_close(ok.matmul(a, b, backend="cuda"), (a.float() @ b.float()).to(BF16))
    assert hopper.launched == ["matmul_hopper"]


@FULL
def test_a_few_rows_that_end_between_vectors(hopper):
    a, b = random(9, 200, dtype=BF16), random(200, 100, dtype=BF16, seed=1)
    whole = a.new_full((9, 128), 7)
    ok.matmul(a, b, out=whole[:, :100], backend="cuda", variant="hopper")
    torch.testing.assert_close(whole[:, :100], a @ b)
    assert hopper.launched == ["matmul_hopper"] and whole[:, 100:].eq(7).all()


@FULL
@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("groups, width", [(n, each) for n in WIDTHS for each in WIDTHS[n]])
def test_each_tile_with_a_bias(model, groups, width, transposed):
    """The gradients bring the other layouts. An odd width is stored without TMA."""
    tiling = Tiling(groups, width, 1 if width < 128 else 2, transposed=transposed)
    for outputs in (296, 301):
        shapes = (140, 72), (outputs, 72), (outputs,)
        tensors = (random(*s, dtype=BF16, device="cpu" if model else "cuda") for s in shapes)
        with tuned_to(**tiling._asdict()):
            assert_right(BY_NAME["linear"], (*tensors, None), "hopper", backend="cuda")


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(2, 48, 1, 1, 1),
        pytest.param(Tiling(2, 128, 1, 1, 0), marks=FULL),
        pytest.param(Tiling(1, 16, 1, 2, 1), marks=FULL),
        pytest.param(Tiling(1, 80, 1, 2, 0), marks=FULL),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(BF16, marks=FULL)], ids=str)
def test_a_batch_in_either_direction(model, dtype, tiling):
    device, variant = "cpu" if model else "cuda", "hopper" if dtype == BF16 else "bf16x3"
    a, b = (random(2, rows, 520, dtype=dtype, device=device, seed=rows) for rows in (70, 136))
    with tuned_to(**tiling._asdict()):
        assert_right(BY_NAME["matmul"], (a, b.mT), variant, backend="cuda")


@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(1, 32, 1, 3, 1, 1),
        pytest.param(Tiling(2, 128, 1, 2, 0, 1), marks=FULL),
        pytest.param(Tiling(1, 16, 1, 8, 0, 1), marks=FULL),
    ],
    ids=str,
)
def test_a_cluster_adds_up_its_splits(model, tiling):
    k = 320 * tiling.splits - 8
    shapes = (37, k), (141, k), (141,)
    x, weight, bias = (random(*s, dtype=BF16, device="cpu" if model else "cuda") for s in shapes)
    with tuned_to(**tiling._asdict()), planning.recording() as records:
        y = ok.linear(x, weight, bias, activation="relu", backend="cuda", variant="hopper")
    torch.testing.assert_close(y, (x.float() @ weight.float().T + bias).relu().to(BF16))
    assert [step.cluster for step in records[0].plan.steps] == [tiling.splits]


@pytest.mark.parametrize("groups", [1, pytest.param(2, marks=FULL)])
def test_long_splits_end_even_if_arriving_at_the_cluster_blocks(hopper, monkeypatch, groups):
    """Each split has more steps than there are stages, so the producer waits for the consumers."""

    def with_blocking_arrival(source):
        text = text_of(source)
        for old, new in (
            ('"barrier.cluster.wait;"', '""'),
            (
                '"barrier.cluster.arrive.relaxed;"',
                '"barrier.cluster.arrive; barrier.cluster.wait;"',
            ),
        ):
            assert text.count(old) == 1
            text = text.replace(old, new)
        return text

    monkeypatch.setattr("opkiln.backends.cuda.simulated.text_of", with_blocking_arrival)
    monkeypatch.setattr(hopper, "_kernels", {})
    a, b = random(9, 2304, dtype=BF16), random(24, 2304, dtype=BF16, seed=1).T
    with tuned_to(**Tiling(groups, 32, 1, splits=2, together=1)._asdict()):
        product = ok.matmul(a, b, backend="cuda", variant="hopper")
    torch.testing.assert_close(product, (a.float() @ b.float()).to(BF16))
    assert hopper.launched == ["matmul_hopper"]


@FULL
@pytest.mark.parametrize("k", [8, 40, 56, 88])
@pytest.mark.parametrize(
    "tiling", [Tiling(1, 64, 1, residents=3), Tiling(2, 160, 2), Tiling(2, 192, 2, 1, 1)], ids=str
)
def test_the_edges_of_every_side_and_layout(model, tiling, k):
    """The gradients bring the other layouts, and take each of the three sizes as k."""
    shapes = (3, 136, k), (3, k, 168)
    a, b = (random(*s, dtype=BF16, device="cpu" if model else "cuda") for s in shapes)
    with tuned_to(**tiling._asdict()):
        assert_right(BY_NAME["matmul"], (a, b), "hopper", backend="cuda")


@FULL
def test_operands_that_start_anywhere_are_repacked(model):
    whole = random(40, 2 * 67 + 8, dtype=BF16, device="cpu" if model else "cuda")
    for start in range(8):
        a, b = whole[:, start : start + 67], whole[:, start : start + 2 * 67 : 2].T
        assert_right(BY_NAME["matmul"], (a, b), "hopper", backend="cuda")
