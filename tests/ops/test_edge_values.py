"""Values that other libraries have got wrong, each with the right answer written out."""

import math

import numpy
import pytest
import torch
from helpers import random

import opkiln as ok
from opkiln.core.dtypes import FLOATS
from opkiln.core.samples import Samples
from opkiln.workbench.verify.accuracy import same_bits


def gradient(function, values, device):
    x = torch.tensor(values, device=device, requires_grad=True)
    function(x).sum().backward()  # this sends a gradient whose strides are 0
    return x.grad.tolist()


def test_gradients_at_the_kinks(device):
    assert gradient(ok.relu, [-1.0, 0.0, 1.0], device) == [0, 0, 1]
    assert gradient(lambda x: ok.leaky_relu(x, -0.5), [-1.0, 0.0, 1.0], device) == [-0.5, -0.5, 1]
    assert gradient(lambda x: ok.clip(x, -2, 3), [-2.5, -2.0, 3.0, 3.5], device) == [0, 1, 1, 0]


def test_clip_bounds(device):
    x = torch.tensor([-5.0, 0.0, 5.0], device=device)
    assert ok.clip(x, 2, -1).tolist() == [-1, -1, -1]
    assert ok.clip(x, min=1).tolist() == [1, 1, 5]
    assert ok.clip(x, max=1e300).tolist() == [-5, 0, 5]


def test_scalars_are_run_time_arguments(device):
    x = torch.full((5,), -1.0, device=device)
    assert [ok.leaky_relu(x, slope)[0].item() for slope in (0.25, 0.5, 2)] == [-0.25, -0.5, -2]
    assert ok.add(x, numpy.float32(0.5))[0].item() == -0.5
    assert ok.softmax(x, numpy.int64(0))[0].item() == pytest.approx(0.2)


def test_integers_wrap_and_keep_all_their_bits(device):
    assert ok.add(torch.tensor([127], dtype=torch.int8, device=device), 1).item() == -128
    assert ok.add(torch.tensor([2**62], device=device), 2**61 + 1).item() == 2**62 + 2**61 + 1


def test_an_integer_plus_a_float_has_the_default_dtype():
    x = torch.ones(3, dtype=torch.int32, device="meta")
    assert ok.add(x, 0.5).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert ok.add(x, 0.5).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_0d_double_does_not_widen_half_and_gets_its_own_gradient(device):
    a = torch.ones(5, 7, dtype=torch.float16, device=device, requires_grad=True)
    b = torch.tensor(0.375, dtype=torch.float64, device=device, requires_grad=True)
    y = ok.add(a, b)
    y.backward(torch.ones_like(y))
    assert (y.dtype, y[0, 0].item()) == (torch.float16, 1.375)
    assert (a.grad.dtype, b.grad.dtype, b.grad.item()) == (torch.float16, torch.float64, 35)


@pytest.mark.parametrize(
    "function", [ok.sigmoid, ok.silu, ok.swiglu, ok.geglu, ok.gelu, lambda x: ok.gelu(x, "tanh")]
)
def test_finite_input_never_gives_nan(device, function):
    values = Samples.seeded(torch.float32, device).extremes()[:21]
    x = torch.cartesian_prod(values, values).requires_grad_()
    y = function(x)
    y.backward(torch.full_like(y, 2.0))
    assert not y.isnan().any() and not x.grad.isnan().any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_gpus_short_gelu_is_within_one_step_for_every_16_bit_value(device, dtype):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    x = x[x.isfinite() & (x > -6) & (x.abs() > 1e-30)]
    exact = x.double() * torch.special.log_ndtr(x.double()).exp()
    steps = ok.gelu(x, backend="cuda").view(torch.int16) - exact.to(dtype).view(torch.int16)
    assert steps.abs().max() <= 1 and steps.abs().float().mean() < 0.01


def test_fnv1a_known_values(device):
    def by_definition(value):
        hashed = 0x811C9DC5
        for byte in value.to_bytes(4, "little"):
            hashed = (hashed ^ byte) * 0x01000193 % 2**32
        return hashed

    values = [0, 1, int.from_bytes(b"foob", "little"), 2**32 - 1]
    x = torch.tensor(values, dtype=torch.uint32, device=device)
    assert ok.fnv1a(x).tolist() == list(map(by_definition, values))
    assert ok.fnv1a(x, 2).tolist() == [by_definition(by_definition(v)) for v in values]


def test_data_movement_keeps_every_bit(device):
    bits = random(64, 64, dtype=torch.int16, device=device)
    bits[0, :3] = torch.tensor([-0x8000, 0x7C01, -1])  # -0, a signalling NaN, a NaN with a payload
    x = bits.view(torch.float16)
    assert same_bits(ok.copy(x), bits)
    assert same_bits(ok.reverse(x), bits.flip(-1))
    assert same_bits(ok.transpose(x), bits.T)
    flags = (bits > 0)[:, 1::3]
    assert torch.equal(ok.reverse(flags, 0), flags.flip(0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("variant", [None, "naive"])
def test_every_16_bit_value_widens_and_rounds_as_in_pytorch(device, dtype, variant):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    other = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]
    for b in (x, other, torch.zeros_like(x)):
        expected = (x.float() + b.float()).to(dtype)
        got = ok.add(x, b, variant=variant)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_softmax_of_masked_rows(device):
    x = random(3, 70001, device=device)
    x[0, :-3] = x[1, ::2] = x[2] = -math.inf
    y = ok.softmax(x)
    torch.testing.assert_close(y[:2], x[:2].softmax(-1), rtol=1e-4, atol=0)
    assert y[2].isnan().all()


def test_lazy_conjugates_and_negations_are_resolved_on_a_cached_plan_too(device):
    z = random(40, dtype=torch.complex64, device=device)
    assert torch.equal(ok.copy(z), z) and torch.equal(ok.copy(z), z)
    assert torch.equal(ok.copy(z.conj()), z.conj().resolve_conj())
    assert torch.equal(ok.relu(z.imag), z.imag.relu())
    assert torch.equal(ok.relu(z.conj().imag), (-z.imag).relu())


def test_a_cached_plan_is_not_used_on_a_misaligned_twin(device):
    whole = random(4100, device=device)
    for start in (0, 0, 1, 2, 4, 3):
        x = whole[start : start + 4096]
        assert torch.equal(ok.relu(x), x.relu())


def test_the_output_keeps_a_channels_last_layout(device):
    x = random(2, 8, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert ok.relu(x).stride() == ok.add(x, x[0, :, :1, :1]).stride() == x.stride()


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_sum_of_nothing_is_zero(device, dtype):
    assert ok.sum(torch.empty(3, 0, dtype=dtype, device=device), 1).tolist() == [0, 0, 0]


def test_amax_splits_its_gradient_among_ties(device):
    assert gradient(ok.amax, [1.0, 7.0, 7.0, -2.0], device) == [0, 0.5, 0.5, 0]


def test_integer_sums_are_int64(device):
    x = torch.full((300,), 2**31 - 1, dtype=torch.int32, device=device)
    assert ok.cumsum(x, 0)[-1].item() == ok.sum(x).item() == 300 * (2**31 - 1)
    assert ok.trace(x[:9].view(3, 3)).item() == 3 * (2**31 - 1)
    assert ok.cumsum(x[:0].view(2, 0, 6), 1).dtype == torch.int64


def test_a_16_bit_scan_carries_in_float32(device):
    y = ok.cumsum(torch.ones(20_000, dtype=torch.bfloat16, device=device), 0)
    assert torch.equal(y, torch.arange(1, 20_001, device=device).bfloat16())


def test_a_pool_window_with_no_real_cell(device):
    x = random(1, 2, 2, 9, device=device).requires_grad_()
    settings = (2, 2), (1, 2), (1, 0), (3, 1)
    y, indices = ok.max_pool2d(x, *settings, return_indices=True)
    assert y.eq(-math.inf).all() and indices.eq(-1).all()
    for result in (y, ok.max_pool2d(x, *settings)):
        assert torch.autograd.grad(result, x, torch.ones_like(y))[0].eq(0).all()


def test_pool_indices_for_ties_and_nan(device):
    x = torch.tensor([[[5, 5, math.nan, 1, -math.inf, -math.inf]] * 2], device=device)
    assert ok.max_pool2d(x, 2, return_indices=True)[1].tolist() == [[[0, 8, 4]]]


def test_pool_keeps_the_layout_and_saves_a_byte_for_each_output(device):
    x = random(2, 8, 10, 10, device=device).contiguous(memory_format=torch.channels_last)
    y = ok.max_pool2d(x.requires_grad_(), 3, 2, 1)
    (grad,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
    assert all(each.is_contiguous(memory_format=torch.channels_last) for each in (y, grad))
    assert [saved.nbytes for saved in y.grad_fn.saved_tensors] == [y.numel()]


def test_a_pool_window_too_large_for_taps(device):
    x = random(2, 20, 20, device=device).requires_grad_()
    (grad,) = torch.autograd.grad(ok.max_pool2d(x, 20).sum(), x)
    assert torch.equal(grad.bool(), x == x.amax((1, 2), keepdim=True))


def test_pool_into_a_pair(device):
    x = random(3, 9, 9, device=device)
    expected = torch.nn.functional.max_pool2d(x, 3, return_indices=True)
    out = tuple(torch.empty_like(each.mT.contiguous()).mT for each in expected)
    ok.max_pool2d(x, 3, return_indices=True, out=out)
    assert all(map(torch.equal, out, expected))


def test_the_longest_kernel(device):
    signal, kernel = random(70_000, device=device), random(65_536, device=device, seed=1)
    expected = (signal.double().unfold(0, 65_536, 97) * kernel).sum(1)
    torch.testing.assert_close(
        ok.correlate(signal, kernel)[::97].double(), expected, rtol=0, atol=2e-3
    )
    with pytest.raises(ok.OpkilnError, match="at most 65536"):
        ok.correlate(signal, signal[:65_537])


def test_a_nan_spoils_only_its_windows_in_the_fft(device):
    signal = random(30_000, device=device)
    signal[12_345] = math.nan
    y = ok.correlate(signal, random(1001, device=device), variant="fft")
    assert y.isnan().nonzero().flatten().tolist() == list(range(11_345, 12_346))
