"""Bad input raises an OpkilnError that says what is accepted, before anything is written."""

import re

import pytest
import torch
from helpers import random

import opkiln as ok

BAD_CALLS = [
    (lambda x: ok.softmax(x.int()), "softmax: x has dtype int32; accepted: float32, float16"),
    (lambda x: ok.softmax(x, 2), "dim 2 is out of range for shape (4, 7); it must be from -2 to 1"),
    (lambda x: ok.softmax(x, 1.0), "dim must be an integer, got float"),
    (lambda x: ok.softmax(x, True), "dim must be an integer, got bool"),
    (lambda x: ok.softmax(x, [1]), "dim must be an integer, got list"),
    (lambda x: ok.softmax(x.tolist()), "x must be a torch.Tensor, got list"),
    (lambda x: ok.softmax(None), "x must be a torch.Tensor, got NoneType"),
    (lambda x: ok.softmax(x.to_sparse()), "must be a dense (strided) tensor"),
    (lambda x: ok.softmax(x, backend="cudaa"), "unknown backend 'cudaa' (did you mean 'cuda'?)"),
    (lambda x: ok.softmax(x, backend=["cpu"]), "unknown backend"),
    (lambda x: ok.softmax(x, variant="niave"), "(did you mean 'naive'?); choose from"),
    (lambda x: ok.softmax(x[:0], variant="none"), "variant 'none'"),
    (lambda x: ok.reshape(x, (-1,), variant="none"), "variant 'none'"),
    (lambda x: ok.kernels("sofmax"), "unknown operator 'sofmax' (did you mean 'softmax'?)"),
    (lambda x: ok.add(x, x.T), "shapes (4, 7) and (7, 4) do not broadcast"),
    (lambda x: ok.add(x, "1"), "b must be a number, got str"),
    (lambda x: ok.add(1, x), "a must be a torch.Tensor, got int"),
    (lambda x: ok.add(x, 2**70), "must fit in 64 bits"),
    (lambda x: ok.add(x, x.to("meta")), "all tensors must be on one device, got"),
    (lambda x: ok.swiglu(x), "the last dimension must be even, got shape (4, 7); pass the two"),
    (lambda x: ok.geglu(x[0, 0]), "as geglu(x, gate)"),
    (lambda x: ok.gelu(x, "Tanh"), "gelu: unknown value of approximate 'Tanh' (did you mean"),
    (lambda x: ok.clip(x), "give at least one"),
    (lambda x: ok.clip(x, x), "min must be a number, got Tensor"),
    (lambda x: ok.leaky_relu(x, 1j), "must be real"),
    (lambda x: ok.leaky_relu(x, 10**400), "got one of 1329"),
    (lambda x: ok.invert_colors(x), "accepted: uint8"),
    (lambda x: ok.invert_colors(x.byte()), "the 4 channels RGBA, got shape (4, 7)"),
    (lambda x: ok.rgb_to_grayscale(x), "the 3 channels RGB"),
    (lambda x: ok.fnv1a(x.long()), "accepted: int32, uint32"),
    (lambda x: ok.fnv1a(x.int(), -1), "rounds must be from 0"),
    (lambda x: ok.interleave(x, x[:2]), "the same shape and dtype"),
    (lambda x: ok.interleave(x, x.double()), "float32 (4, 7) and float64 (4, 7)"),
    (lambda x: ok.transpose(x[0]), "at least 2 dimensions"),
    (lambda x: ok.reshape(x, (5, -1)), "cannot hold the 28 elements"),
    (lambda x: ok.reshape(x, (-1, -1)), "at most one may be -1"),
    (lambda x: ok.reshape(x, (28.0,)), "shape must be an integer or a list of integers"),
    (lambda x: ok.sum(x, (0, -2)), "more than once"),
    (lambda x: ok.amax(x, 2), "dim 2 is out of range"),
    (lambda x: ok.amax(x[:0]), "dim 0 of shape (0, 7) is empty, so it has no maximum"),
    (lambda x: ok.amax(x.cfloat()), "has dtype complex64"),
    (lambda x: ok.cumsum(x, -3), "dim -3 is out of range"),
    (lambda x: ok.trace(x, 0, 1, -1), "axis1=1 and axis2=-1 are the same dimension"),
    (lambda x: ok.trace(x[0]), "at least 2 dimensions"),
    (lambda x: ok.max_pool2d(x, 2), "x must be (C, H, W) or (N, C, H, W)"),
    (lambda x: ok.max_pool2d(x[None], 5), "the window (5, 5) with dilation (1, 1) is larger than"),
    (lambda x: ok.max_pool2d(x[None], 3, padding=2), "padding (2, 2) must be at most half of"),
    (lambda x: ok.max_pool2d(x[None], 2, 0), "stride must be one or two integers from 1"),
    (lambda x: ok.max_pool2d(x[None], (2, 2, 2)), "kernel_size must be one or two integers"),
    (lambda x: ok.max_pool2d(x[None], 2.0), "kernel_size must be an integer or a list"),
    (lambda x: ok.max_pool2d(x[None], 1, return_indices=True, out=x[None] + 1), "needs 2 tensor"),
    (lambda x: ok.correlate(x, x.flatten()), "the kernel has 28 taps; it needs at least 1"),
    (lambda x: ok.correlate(x, x[0, :0]), "the kernel has 0 taps"),
    (lambda x: ok.correlate(x, x), "signal must be (..., n) and kernel (k,)"),
    (lambda x: ok.correlate(x, x[0].double()), "got float32 and float64"),
    (lambda x: ok.rms_norm(x, x[:, 0]), "x must be (..., n) and weight (n,), got (4, 7) and (4,)"),
    (lambda x: ok.rms_norm(x, x[0].half()), "got float32 and float16"),
    (lambda x: ok.rms_norm(x, x[0], None), "eps must be a number, got NoneType"),
    (lambda x: ok.layer_norm(x, None, x[:, 0]), "(..., n) and bias (n,), got (4, 7) and (4,)"),
    (lambda x: ok.layer_norm(x, x[0].half()), "got float32 and float16"),
    (lambda x: ok.layer_norm(x[0, 0]), "x must have at least one dimension"),
    (lambda x: ok.rope(x, x, x), "the tables' width must be even"),
    (lambda x: ok.rope(x, x[:3, :2], x[:3, :2]), "must broadcast to those of x, got x (4, 7)"),
    (lambda x: ok.rope(x, x[:, :2], x[:, :4]), "and the tables the same one"),
    (lambda x: ok.cross_entropy(x, x[:, 0]), "target has dtype float32; accepted: int64"),
    (lambda x: ok.cross_entropy(x, x[0].long()), "target (...), got (4, 7) and (7,)"),
    (lambda x: ok.cross_entropy(x, x[:, 0].long(), reduction="avg"), "unknown reduction 'avg'"),
    (lambda x: ok.cross_entropy(x, x[:, 0].long(), label_smoothing=2), "from 0 to 1, got 2.0"),
    (lambda x: ok.linear_cross_entropy(x, x.T, x[:, 0].long()), "got (4, 7), (7, 4) and (4,)"),
    (lambda x: ok.linear_cross_entropy(x, x, x[:, 0].long(), x[0]), "bias must have shape (4,)"),
    (lambda x: ok.linear_cross_entropy(x, x.half(), x[:, 0].long()), "got float32, float16"),
    (lambda x: ok.matmul(x, x), "the inner sizes 7 and 4 of shapes (4, 7) and (4, 7) differ"),
    (lambda x: ok.matmul(x, x.T.double()), "must match outside autocast, got float32, float64"),
    (lambda x: ok.matmul(x, x[0, 0]), "at least one dimension"),
    (lambda x: ok.linear(x, x.T), "x must be (..., k) and weight (n, k)"),
    (lambda x: ok.linear(x, x, x[0]), "bias must have shape (4,), got (7,)"),
    (lambda x: ok.linear(x, x, activation="gleu"), "(did you mean 'gelu'?)"),
    (lambda x: ok.linear(x, x, activation=torch.relu), "activation must be a string or None"),
    (lambda x: ok.sum(x, 0, "yes"), "keepdim must be True or False"),
    (lambda x: ok.relu(x.view(*[1] * 15, 4, 7)), "up to 16 dimensions, got 17"),
    (lambda x: ok.relu(x, out=x.T), "out="),
    (lambda x: ok.relu(x, out=x[:2].clone()), "must be float32 of shape (4, 7), got float32 of"),
    (lambda x: ok.relu(x, out=x.double()), "never resized or cast"),
    (lambda x: ok.relu(x, out=[1]), "out= must be a torch.Tensor"),
    (lambda x: ok.relu(x, out=x.to("meta")), "one device"),
    (lambda x: ok.relu(x[1:], out=x[:-1]), "out= overlaps x; it must be x itself or separate"),
    (lambda x: ok.relu(x.clone(), out=x[:1].expand(4, 7)), "overlap each other"),
    (lambda x: ok.add(x, x[0], out=x), "out= overlaps b"),
    (lambda x: ok.transpose(x[:, :4], out=x[:, :4]), "it must be separate"),
    (lambda x: ok.relu(x.clone().requires_grad_(), out=x), "when a gradient is needed"),
    (lambda x: ok.relu(x.clone(), out=x._neg_view()), "negated view"),
]


@pytest.mark.parametrize("bad, words", BAD_CALLS, ids=[words[:40] for _, words in BAD_CALLS])
def test_is_refused_with_the_cause(device, bad, words):
    x = random(4, 7, device=device)
    before = x.clone()
    ok.softmax(x, 1)  # a cached plan must not let a similar bad call through
    with pytest.raises(ok.OpkilnError, match=re.escape(words)):
        bad(x)
    assert torch.equal(x, before)


def test_a_tensor_whose_storage_was_freed_is_refused(device):
    x = random(40, device=device)
    ok.relu(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(ok.OpkilnError, match=r"shape \(40,\) has no memory"):
        ok.relu(x)


def test_a_bad_dimension_is_also_an_index_error():
    with pytest.raises(IndexError) as caught:
        ok.reverse(torch.ones(3), 1)
    assert isinstance(caught.value, ok.OpkilnError) and isinstance(caught.value, RuntimeError)


def test_interleaved_views_that_do_not_touch_are_accepted(device):
    x = random(6, 8, device=device)
    expected = x[:, :4].relu()
    ok.relu(x[:, :4], out=x[:, 4:])
    assert torch.equal(x[:, 4:], expected)


@pytest.mark.gpu
def test_devices_do_not_mix():
    x = torch.ones(4, device="cuda")
    with pytest.raises(ok.OpkilnError, match="cuda:0 and cpu"):
        ok.add(x, x.cpu())
    with pytest.raises(ok.OpkilnError, match="backend 'cpu' cannot run tensors on cuda:0"):
        ok.relu(x, backend="cpu")
    assert ok.add(torch.tensor(2.0), x).tolist() == [3] * 4
