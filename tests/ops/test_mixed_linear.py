"""The private operator for a linear layer with float32 parameters under autocast."""

import pytest
import torch
import torch.nn.functional as F
from helpers import random
from torch.nn import Parameter

import opkiln as ok
from opkiln.core.tensors import dense
from opkiln.dispatch import call
from opkiln.ops.common.takeover import Situation
from opkiln.ops.matmul.takeover import TAKEOVERS
from opkiln.ops.mixed_linear import MIXED_LINEAR, mixed_linear

BF16 = torch.bfloat16


def layer(device, is_transposed, has_bias=True):
    weight = random(*(40, 24)[:: 1 if is_transposed else -1], device=device, seed=1)
    return Parameter(weight), Parameter(random(24, device=device, seed=2)) if has_bias else None


def plain(x, weight, bias, is_transposed):
    return F.linear(x, weight.mT if is_transposed else weight, bias)


def assert_near(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).norm() <= 0.02 * theirs.norm()


@pytest.mark.parametrize(
    "shape, order, is_transposed, has_bias, for_x",
    [
        ((3, 7, 40), (0, 1, 2), False, True, True),
        ((3, 7, 40), (1, 0, 2), True, True, True),
        ((40,), (0,), False, False, False),
        ((0, 40), (0, 1), True, True, True),
    ],
)
def test_both_passes_are_those_of_autocast(device, shape, order, is_transposed, has_bias, for_x):
    x = random(*shape, device=device).permute(order).requires_grad_(for_x)
    weight, bias = layer(device, is_transposed, has_bias)
    leaves = [each for each in (x, weight, bias) if each is not None and each.requires_grad]

    def passes(function):
        with torch.autocast(device.type, BF16):
            y = function(x, weight, bias, is_transposed)
        return y, *torch.autograd.grad(y, leaves, random(*y.shape, dtype=BF16, device=device))

    ours = passes(mixed_linear)
    assert "MixedLinear" in ours[0].grad_fn.name()
    assert_near(ours, passes(plain))


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_double_backward_reaches_the_float32_weight(device, is_transposed):
    leaves = (random(5, 40, device=device).requires_grad_(), *layer(device, is_transposed))

    def of_penalty(function):
        with torch.autocast(device.type, BF16):
            loss = function(*leaves, is_transposed).float().square().sum()
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), leaves)

    assert_near(of_penalty(mixed_linear), of_penalty(plain))


def test_it_refuses_other_dtypes():
    with pytest.raises(ok.OpkilnError, match="x must have 16 bits"):
        call(MIXED_LINEAR, (random(2, 40), *layer("cpu", False)), (), (False,), None, None)


@pytest.mark.parametrize(
    "columns, has_bias, is_taken",
    [(50257, False, True), (50257, True, False), (50304, False, False)],
)
def test_a_compiled_model_gets_only_ragged_products_without_a_bias(columns, has_bias, is_taken):
    at = Situation(False, True, (True, True, has_bias), BF16, False, True, False, is_compiled=True)
    x, weight = (dense((rows, 768), torch.float32) for rows in (8192, columns))
    bias = dense((columns,), torch.float32) if has_bias else None
    assert (TAKEOVERS[0].why_not(at, x, weight, bias) is None) == is_taken
