"""Derivatives of the second and third order, against those of plain PyTorch in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import BY_NAME, random, torch_op
from torch.utils.checkpoint import checkpoint

import opkiln as ok
from opkiln.core.signature import as_tuple
from opkiln.ops.glu.with_linear import swiglu_linear
from opkiln.ops.residual_norm import residual_norm

F64, EPS, FULL = torch.float64, 0.1, pytest.mark.full
X, ROW = (2, 3, 8), (8,)


def leaves(shapes, dtype=F64, device="cpu"):
    drawn = (random(*shape, seed=seed).to(device, dtype) for seed, shape in enumerate(shapes))
    return [x.requires_grad_() for x in drawn]


def derivatives(function, inputs, orders=3):
    """Differentiate a penalty on the results, then a penalty on those gradients, and so on."""
    values, found = as_tuple(function(*inputs)), []
    for order in range(1, orders + 1):
        penalty = sum((x.double() + random(*x.shape).to(x.device)).sin().sum() for x in values)
        values = torch.autograd.grad(penalty, inputs, create_graph=order < orders)
        found += values
    return found


def assert_same_derivatives(ours, theirs, inputs):
    torch.testing.assert_close(derivatives(ours, inputs), derivatives(theirs, inputs))


def norm(x, weight=1, bias=0, centered=True):
    x = x - x.mean(-1, keepdim=True) if centered else x
    return x / (x.square().mean(-1, keepdim=True) + EPS).sqrt() * weight + bias


def like_reference(name, shapes, *attributes):
    op = BY_NAME[name]
    pair = (torch_op(op), op.reference)
    ours, theirs = (lambda *tensors, f=f: f(*tensors, *attributes) for f in pair)
    return pytest.param(ours, theirs, shapes, id=name)


def rope_with_fixed_tables(rope):
    return lambda x: rope(x, *(random(3, 8, seed=seed).to(x) for seed in (1, 2)), False)


@pytest.mark.parametrize(
    "ours, theirs, shapes",
    [
        *(like_reference(name, [X]) for name in ("relu", "sigmoid", "silu", "gelu", "gelu.tanh")),
        like_reference("leaky_relu", [X], 0.2),
        like_reference("clip", [X], -0.5, 1.0),
        like_reference("swiglu", [X]),
        like_reference("geglu", [X]),
        like_reference("swiglu.pair", [X, X]),
        like_reference("geglu.pair", [X, ROW]),
        like_reference("softmax", [X], 1),
        like_reference("max_pool2d", [(2, 7, 9)], (3, 2), (2, 1), (1, 0), (1, 2), True),
        pytest.param(
            *(
                lambda x, f=f: f(x, 3, 2, return_indices=True)[0]
                for f in (ok.max_pool2d, F.max_pool2d)
            ),
            [(2, 7, 9)],
            id="indices",
        ),
        like_reference("cumsum", [X], -1),
        like_reference("rms_norm", [X, ROW], EPS),
        like_reference("layer_norm", [X, ROW, ROW], EPS),
        like_reference("rope", [X, (3, 4), (3, 4)], True),
        like_reference("linear", [X, (5, 8), (5,)], "gelu"),
        pytest.param(partial(ok.layer_norm, eps=EPS), norm, [X], id="no parameters"),
        pytest.param(partial(ok.layer_norm, eps=EPS), norm, [X, ROW], id="no bias"),
        pytest.param(lambda x: ok.swiglu(x, x), lambda x: F.silu(x) * x, [X], id="one input twice"),
        pytest.param(
            *map(rope_with_fixed_tables, (ok.rope, BY_NAME["rope"].reference)), [X], id="fixed"
        ),
    ],
)
def test_operators(device, ours, theirs, shapes):
    assert_same_derivatives(ours, theirs, leaves(shapes, device=device))


@pytest.mark.parametrize("reduction, smoothing", [("mean", 0.0), ("sum", 0.1), ("none", 0.1)])
def test_cross_entropy(device, reduction, smoothing):
    target = torch.tensor([0, 7, -100, 3], device=device)
    options = {"target": target, "reduction": reduction, "label_smoothing": smoothing}

    def ours(x):
        unread = torch.where((target == -100)[:, None], torch.nan, 0)
        return ok.cross_entropy(x + unread, target, reduction=reduction, label_smoothing=smoothing)

    theirs = partial(F.cross_entropy, **options)
    assert_same_derivatives(ours, theirs, leaves([(4, 8)], device=device))


@pytest.mark.parametrize(
    "centered, has_branch, rate, keeps_sum",
    [
        (True, True, 0.5, True),
        pytest.param(False, False, 0.0, True, marks=FULL),
        pytest.param(False, True, 0.0, False, marks=FULL),
        pytest.param(True, False, 0.0, False, marks=FULL),
    ],
)
def test_residual_norm(device, centered, has_branch, rate, keeps_sum):
    def fused(x, weight, bias, branch=None, keeps_sum=keeps_sum):
        torch.manual_seed(0)
        options = {"centered": centered, "dropout_p": rate, "keeps_sum": keeps_sum}
        s, y, _ = residual_norm(
            x, branch, weight, bias, EPS, **options, saves_copy=not keeps_sum, backend="cuda"
        )
        return (s, y) if keeps_sum else y

    def plain(x, weight, bias, branch=0):
        s = x + branch * factors
        return (s, norm(s, weight, bias, centered))[not keeps_sum :]

    inputs = leaves([X, ROW, ROW, X][: 3 + has_branch], device=device)
    zeros = torch.zeros_like(inputs[0])
    factors = fused(zeros, *inputs[1:3], zeros + 1)[0].detach() if rate else 1
    assert_same_derivatives(fused, plain, inputs)


@FULL
def test_the_narrow_copy_of_residual_norm(device):
    def fused(x, weight):
        options = {"centered": True, "narrow": torch.float16, "backend": "cuda"}
        return residual_norm(x, None, weight, None, EPS, **options)[2]

    inputs = leaves([X, ROW], torch.float32, device)
    got, expected = (derivatives(f, inputs, 2) for f in (fused, lambda *a: norm(*a).half()))
    torch.testing.assert_close(got, expected, atol=1e-2, rtol=1e-2)


def test_a_second_derivative_of_zero_is_a_tensor(device):
    (x,) = leaves([X], device=device)
    (dx,) = torch.autograd.grad(ok.relu(x).sum(), x, create_graph=True)
    assert torch.equal(torch.autograd.grad(dx.sum(), x)[0], torch.zeros_like(x))


def test_16_bit_tensors_are_widened(device):
    """These squares do not fit in float16."""
    x, weight = leaves([X, ROW], torch.float16, device)

    def second(function, x, weight):
        y = function(x * 1000, weight)
        (dx,) = torch.autograd.grad(y, x, random(*X, seed=2).half().to(y), create_graph=True)
        return torch.autograd.grad(dx, x, random(*X, seed=3).half().to(y))[0].double()

    expected = second(partial(norm, centered=False), x.double(), weight.double())
    torch.testing.assert_close(second(ok.rms_norm, x, weight), expected, atol=5e-3, rtol=5e-3)


def hessian(function, x):
    return torch.func.jacrev(torch.func.grad(lambda x: function(x).sin().sum()))(x)


def batched_hessian(function, x):
    return torch.autograd.functional.hessian(lambda x: function(x).sin().sum(), x, vectorize=True)


def with_hooks(function, x):
    with torch.autograd.graph.save_on_cpu():
        return derivatives(partial(checkpoint, function, use_reentrant=False), [x])


@pytest.mark.parametrize("transform", [hessian, batched_hessian, with_hooks])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_with_the_rest_of_pytorch(transform):
    (x,) = leaves([X])
    got = transform(lambda x: ok.silu(ok.layer_norm(x, eps=EPS)), x)
    torch.testing.assert_close(got, transform(lambda x: F.silu(norm(x)), x))


def test_a_gated_layer_whose_factors_depend_on_each_other():
    def layer(function):
        return lambda gate, weight: function(gate, 2 * gate, weight, None)

    plain = layer(lambda gate, up, *rest: F.linear(F.silu(gate) * up, *rest))
    assert_same_derivatives(layer(swiglu_linear), plain, leaves([X, (5, 8)]))
