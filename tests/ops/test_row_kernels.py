"""The row kernels with several outputs, mixed dtypes, values for each row, and column sums."""

from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import assert_right, random, unregister

from opkiln.backends.checking import checking
from opkiln.backends.rows import Rows, View
from opkiln.core.contract import Operator, Terms
from opkiln.core.tensors import dense
from opkiln.dispatch import declare
from opkiln.ops.common.rows import RowLoop, Rule, cpu, cuda
from opkiln.workbench.support.cards import simulating

FOLDER = Path(__file__).parents[1] / "kernels" / "center"
RULES = Rule(FOLDER, "Center"), Rule(FOLDER, "CenterAndSum", sums_columns=True)
F32, BF16 = torch.float32, torch.bfloat16
FULL = pytest.mark.full


def center(x, residual, weight, offset):
    total = x + residual
    mean = total.mean(-1)
    return (total - mean[..., None]) * weight + offset[..., None], total, mean


def center_terms(x, residual, weight, offset):
    size, n = x.abs() + residual.abs(), x.shape[-1]
    of_y = (size + size.mean(-1, keepdim=True)) * weight.abs() + offset.abs()[..., None]
    return Terms(of_y, n), Terms(size), Terms(size.mean(-1), n)


def center_and_sum(x):
    y = x - x.mean(-1, keepdim=True)
    return y, x.sum(0), y.sum(0)


def center_and_sum_terms(x):
    size = x.abs() + x.abs().mean(-1, keepdim=True)
    return Terms(size, x.shape[1]), Terms(x.abs().sum(0), len(x)), Terms(size.sum(0), sum(x.shape))


CENTER = Operator(
    "center",
    "(Tensor x, Tensor residual, Tensor weight, Tensor offset) -> (Tensor, Tensor, Tensor)",
    lambda x, *_: [dense(x.shape, x.dtype), dense(x.shape, F32), dense(x.shape[:-1], F32)],
    reference=center,
    terms=center_terms,
    output_names=("y", "total", "mean"),
)
CENTER_AND_SUM = Operator(
    "center_and_sum",
    "(Tensor x) -> (Tensor, Tensor, Tensor)",
    lambda x: [dense(x.shape, x.dtype), dense(x.shape[1:], F32), dense(x.shape[1:], x.dtype)],
    reference=center_and_sum,
    terms=center_and_sum_terms,
    output_names=("y", "of_x", "of_y"),
)


def center_loop(plan):
    view = partial(View.of, plan.call)
    inputs = [view("x"), view("residual"), view("weight", is_parameter=True)]
    rows = Rows.over([view("y"), view("total")], inputs, [view("offset")], [view("mean")])
    return RowLoop(RULES[0], rows)


def center_and_sum_loop(plan):
    rows = Rows.over([View.of(plan.call, "y")], [View.of(plan.call, "x")])
    return RowLoop(RULES[1], rows, column_sums=tuple(map(plan.call.slot, ("of_x", "of_y"))))


@pytest.fixture(scope="module", autouse=True)
def declared():
    loops = {CENTER: center_loop, CENTER_AND_SUM: center_and_sum_loop}
    for rule, (op, loop) in zip(RULES, loops.items(), strict=True):
        declare(op, cuda=cuda.variants(rule, loop), cpu=cpu.variants(loop))
    yield
    for op in loops:
        unregister(op)


@pytest.mark.parametrize(
    "variant, shape",
    [
        ("block", (2, 3, 1031)),
        ("simd", (2, 3, 4500)),
        pytest.param("block", (37, 64), marks=FULL),
        pytest.param("split", (3, 9001), marks=FULL),
        pytest.param("cluster", (3, 9001), marks=FULL),
    ],
)
def test_several_outputs_of_mixed_dtypes(device, variant, shape):
    device = torch.device("cpu") if variant == "simd" else device
    if variant == "cluster" and device.type == "cuda" and torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("needs a GPU with clusters")
    kinds = enumerate([(shape, BF16), (shape, F32), (shape[-1:], F32), (shape[:-1], BF16)])
    arguments = tuple(random(*s, dtype=d, device=device, seed=seed) for seed, (s, d) in kinds)
    with checking(), simulating(90 if variant == "cluster" else None):
        assert_right(CENTER, arguments, variant, backend=None if variant == "simd" else "cuda")


@pytest.mark.parametrize(
    "variant, shape",
    [
        ("block", (70, 96)),
        ("block", (1100, 131)),
        pytest.param("block", (70, 1031), marks=FULL),
        pytest.param("split", (5, 9000), marks=FULL),
        pytest.param("split", (45, 9001), marks=FULL),
    ],
)
def test_two_column_sums(device, variant, shape):
    with checking():
        x = random(*shape, dtype=BF16, device=device)
        assert_right(CENTER_AND_SUM, (x,), variant, backend="cuda")
