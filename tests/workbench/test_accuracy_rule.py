"""The rule from both sides: plain float32 code passes, and plausible wrong answers fail."""

import numpy
import pytest
import torch
from helpers import BY_NAME, OPERATORS, random, typical_case

from opkiln.core.dtypes import FLOATS, dtype_name
from opkiln.core.signature import as_tuple
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import mismatch, worse_than_pytorch

MATRIX = [
    pytest.param(op, dtype, id=f"{op.name}-{dtype_name(dtype)}")
    for op in OPERATORS
    for dtype in [d for d in FLOATS if d in op.dtypes] or op.dtypes[:1]
]


def wrong_answers(right):
    yield "zeros", torch.zeros_like(right)
    yield "a constant", torch.full_like(right, right.flatten()[0].item())
    if right.is_floating_point():
        yield "too large", right * (1.05 if right.itemsize == 2 else 1.01)
        yield "a NaN", right.flatten().index_fill(0, torch.tensor(0), torch.nan).view(right.shape)
    # The last element that matters: after a relu, the very last may rightly be zero.
    dropped = right.flatten().clone()
    dropped[
        (dropped.double().abs() >= dropped.double().abs().median())
        .logical_and(dropped != 0)
        .nonzero()[-1]
    ] = 0
    yield "an element left out", dropped.view(right.shape)


def assert_separates(right, expected):
    assert mismatch(right, expected) is None
    for name, wrong in wrong_answers(right):
        assert mismatch(wrong, expected) is not None, name


@pytest.mark.parametrize("op, dtype", MATRIX)
def test_rule_separates_right_from_wrong(op, dtype):
    arguments = typical_case(op, dtype=dtype)
    plain = oracle.map_tensors(op, arguments, lambda x: x.float() if x.itemsize == 2 else x)
    outputs = oracle.expected_outputs(op, arguments)
    for got, expected in zip(as_tuple(op.reference(*plain)), outputs, strict=True):
        assert_separates(got.to(expected.dtype), expected)
    if oracle.is_differentiable(op, arguments):
        grads = oracle.incoming_gradients(outputs)
        wide = [grad.float() if grad.itemsize == 2 else grad for grad in grads]
        got = oracle.backward_of(op, op.reference, plain, wide)()
        for each, expected in zip(
            got, oracle.expected_gradients(op, arguments, grads), strict=True
        ):
            assert_separates(each.to(dtype), expected)


def in_sequence(x):
    """A float32 sum along the last dimension, one term after another."""
    return torch.from_numpy(numpy.add.accumulate(x.numpy(), axis=-1, dtype=numpy.float32)[..., -1])


@pytest.mark.parametrize("data", ["signed", "positive", "constant"])
def test_sequential_sum_passes_and_a_dropped_term_fails(data):
    x = random(64, 4096)
    x = {"signed": x, "positive": x.abs(), "constant": torch.full_like(x, 0.1)}[data]
    (expected,) = oracle.expected_outputs(BY_NAME["sum"], (x, (1,), False))
    assert mismatch(in_sequence(x), expected) is None
    assert mismatch(in_sequence(x[:, :-1]), expected) is not None


def test_sequential_softmax_passes_and_a_dropped_term_fails():
    x = random(64, 4096)
    e = (x - x.amax(1, keepdim=True)).exp()
    (expected,) = oracle.expected_outputs(BY_NAME["softmax"], (x, 1))
    assert mismatch(e / in_sequence(e)[:, None], expected) is None
    assert mismatch(e / in_sequence(e[:, :-1])[:, None], expected) is not None


def test_sequential_scan_and_correlation_pass_and_a_dropped_term_fails():
    x, kernel = random(4159), random(4096, seed=1)
    (expected,) = oracle.expected_outputs(BY_NAME["cumsum"], (kernel, 0))
    scanned = torch.from_numpy(numpy.add.accumulate(kernel.numpy(), dtype=numpy.float32))
    assert mismatch(scanned, expected) is None
    assert mismatch(scanned - kernel, expected) is not None
    (expected,) = oracle.expected_outputs(BY_NAME["correlate"], (x, kernel))
    products = x.unfold(0, 4096, 1) * kernel
    assert mismatch(in_sequence(products), expected) is None
    assert mismatch(in_sequence(products[:, :-1]), expected) is not None


def test_second_bar_refuses_a_sequential_sum_as_a_default():
    x = random(256, 4096).abs()
    (expected,) = oracle.expected_outputs(BY_NAME["sum"], (x, (1,), False))
    assert "RMS" in worse_than_pytorch(in_sequence(x), x.sum(1), expected)
    assert worse_than_pytorch(x.sum(1), x.sum(1), expected) is None


def test_textbook_erf_gelu_passes_and_the_tanh_form_fails():
    first, gate = torch.full((2001,), 100.0), torch.linspace(-9, 9, 2001)
    (expected,) = oracle.expected_outputs(BY_NAME["geglu.pair"], (first, gate))
    assert mismatch(first * (0.5 * gate * (1 + torch.erf(gate * 0.70710678))), expected) is None
    assert mismatch(first * torch.nn.functional.gelu(gate, approximate="tanh"), expected)


def test_special_values_must_sit_in_the_same_places():
    x = torch.tensor([torch.nan, torch.inf, 1.0])
    (expected,) = oracle.expected_outputs(BY_NAME["relu"], (x,))
    assert mismatch(x, expected) is None
    for wrong in ([0, torch.inf, 1], [torch.nan, 3e38, 1], [torch.nan, -torch.inf, 1]):
        assert "1 of 3" in mismatch(torch.tensor(wrong), expected)
    assert "expected float32 (3,)" in mismatch(x[None], expected)
    assert "expected float32 (3,)" in mismatch(x.double(), expected)
