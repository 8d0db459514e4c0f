"""Random shapes, strides and offsets against float64."""

import math

import pytest
import torch
from helpers import BY_NAME, assert_right, random
from hypothesis import given, settings
from hypothesis import strategies as st

import opkiln as ok
from opkiln.backends.indexing import Index, Space
from opkiln.core.dtypes import NUMBERS

FULL = pytest.mark.full
SIZES = st.sampled_from([1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 130])


def shapes(min_rank=1, max_rank=3):
    some = st.lists(SIZES, min_size=min_rank, max_size=max_rank).map(tuple)
    return some.filter(lambda shape: math.prod(shape) < 40_000)


def strided(data, shape, device, dtype=torch.float32, may_expand=True):
    """A view with its dimensions in any order, gaps, steps, repeats and an offset."""
    strides, reach = [0] * len(shape), 1
    for dim in data.draw(st.permutations(range(len(shape)))):
        step = data.draw(st.sampled_from([1, 1, 1, 2, 0] if may_expand else [1, 1, 2]))
        strides[dim] = reach * step
        reach = max(reach, strides[dim] * shape[dim] + data.draw(st.sampled_from([0, 0, 1, 4])))
    offset = data.draw(st.sampled_from([0, 0, 1, 4]))
    return random(reach + offset, dtype=dtype, device=device).as_strided(shape, strides, offset)


def dims(data, shape):
    return data.draw(st.integers(-len(shape), len(shape) - 1))


@given(data=st.data(), shape=shapes())
def test_add_broadcasts(device, data, shape):
    a, b = (
        strided(data, tuple(data.draw(st.sampled_from([n, n, 1])) for n in shape[cut:]), device)
        for cut in (0, data.draw(st.integers(0, len(shape))))
    )
    assert_right(BY_NAME["add"], (a, b))
    assert ok.add(a, b).is_contiguous() == torch.add(a, b).is_contiguous()


@pytest.mark.parametrize("name", ["softmax", "reverse", "cumsum"])
@given(data=st.data(), shape=shapes())
def test_along_any_dimension(device, name, data, shape):
    x, grad = strided(data, shape, device), strided(data, shape, device)
    assert_right(BY_NAME[name], (x, dims(data, shape)), grads=[grad])


@pytest.mark.parametrize("name", ["sum", "amax"])
@given(data=st.data(), shape=shapes(max_rank=4), keepdim=st.booleans())
def test_over_any_dimensions(device, name, data, shape, keepdim):
    chosen = tuple(data.draw(st.sets(st.integers(0, len(shape) - 1))))
    assert_right(BY_NAME[name], (strided(data, shape, device), chosen, keepdim))


@given(data=st.data(), shape=shapes(min_rank=2), offset=st.integers(-6, 6))
def test_trace_over_any_axes(device, data, shape, offset):
    axis1, axis2, *_ = data.draw(st.permutations(range(len(shape))))
    x = strided(data, shape, device)
    assert_right(BY_NAME["trace"], (x, offset, axis1, axis2 - len(shape)))
    expected = x.cpu().numpy().trace(offset, axis1, axis2)
    assert ok.trace(x, offset, axis1, axis2).shape == expected.shape


@given(data=st.data(), shape=shapes(max_rank=2))
def test_correlate(device, data, shape):
    kernel = strided(data, (data.draw(st.integers(1, shape[-1])),), device)
    assert_right(BY_NAME["correlate"], (strided(data, shape, device), kernel))


@given(data=st.data(), shape=shapes())
def test_rms_norm(device, data, shape):
    tensors = strided(data, shape, device), strided(data, shape[-1:], device)
    assert_right(BY_NAME["rms_norm"], (*tensors, 1e-5))


@FULL
@given(data=st.data(), shape=shapes())
def test_layer_norm(device, data, shape):
    parameters = (strided(data, shape[-1:], device) for _ in range(2))
    x, grad = strided(data, shape, device), strided(data, shape, device)
    assert_right(BY_NAME["layer_norm"], (x, *parameters, 1e-5), grads=[grad])


@FULL
@given(data=st.data(), shape=shapes(), reduction=st.sampled_from(["mean", "sum", "none"]))
def test_cross_entropy(device, data, shape, reduction):
    target = (strided(data, shape[:-1], device) * 1000).long() % shape[-1]
    arguments = (strided(data, shape, device), target, 1, reduction, 0.0)
    assert_right(BY_NAME["cross_entropy"], arguments)


@FULL
@given(data=st.data(), shape=shapes(), interleaved=st.booleans())
def test_rope(device, data, shape, interleaved):
    leading = (data.draw(st.sampled_from([n, 1])) for n in shape[:-1])
    tables = (*leading, 2 * data.draw(st.integers(1, shape[-1])))
    x = strided(data, (*shape[:-1], 2 * shape[-1]), device)
    cos, sin = strided(data, tables, device), strided(data, tables, device)
    assert_right(BY_NAME["rope"], (x, cos, sin, interleaved))


@given(data=st.data(), shape=shapes(), n=SIZES)
def test_matmul(device, data, shape, n):
    right = data.draw(st.sampled_from([shape[-1:], (shape[-1], n), (*shape[:-2], shape[-1], n)]))
    assert_right(BY_NAME["matmul"], (strided(data, shape, device), strided(data, right, device)))


@pytest.mark.full
@settings(max_examples=settings.default.max_examples // 4)
@given(data=st.data(), queries=SIZES, keys=SIZES, size=SIZES, group=st.integers(1, 3))
def test_attention(device, data, queries, keys, size, group):
    q = strided(data, (2, 2 * group, queries, size), device)
    k, v = (strided(data, (2, 2, keys, size), device) for _ in "kv")
    scores = data.draw(st.sampled_from([(), (queries, keys), (2, 1, 1, keys), (2 * group, 1, 1)]))
    mask = strided(data, scores, device) if scores else None
    mask = mask > 0 if scores and data.draw(st.booleans()) else mask
    is_causal = not scores and data.draw(st.booleans())
    assert_right(BY_NAME["attention"], (q, k, v, mask, is_causal, None, True))


@settings(max_examples=settings.default.max_examples // 2)
@given(data=st.data(), ceil_mode=st.booleans(), with_indices=st.booleans())
def test_max_pool2d_with_any_window(device, data, ceil_mode, with_indices):
    def pair(low, high):
        return data.draw(st.integers(low, high)), data.draw(st.integers(low, high))

    size, stride, dilation = (
        pair(1, 4),
        pair(1, 3),
        data.draw(st.sampled_from([(1, 1), (1, 1), (2, 3)])),
    )
    padding = tuple(data.draw(st.integers(0, side // 2)) for side in size)
    x = strided(data, (2, data.draw(st.sampled_from([1, 3, 8])), *pair(10, 19)), device)
    x._base.round_()  # for ties
    op = BY_NAME["max_pool2d.indices" if with_indices else "max_pool2d.taps"]
    assert_right(op, (x, size, stride, padding, dilation, ceil_mode))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "name, window",
    [
        ("max_pool2d.indices", ((17, 19), (3, 2), (8, 5), (1, 2), True)),
        ("max_pool2d", ((40, 70), (40, 70), (0, 0), (1, 1), False)),
        pytest.param("max_pool2d.taps", ((5, 50), (1, 1), (1, 25), (1, 1), False), marks=FULL),
        pytest.param("max_pool2d.taps", ((64, 1), (1, 64), (32, 0), (1, 1), False), marks=FULL),
        pytest.param("max_pool2d.taps", ((15, 15), (1, 1), (7, 7), (1, 1), False), marks=FULL),
    ],
)
def test_max_pool2d_with_a_large_window(device, name, window, channels_last):
    x = random(1, 8, 40, 70, device=device).round()
    x[0, 0], x[0, 1, 5::9, 3::11], x[0, 2, :30] = -math.inf, math.nan, -math.inf
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    assert_right(BY_NAME[name], (x, *window))


@given(data=st.data(), shape=shapes(min_rank=2))
def test_transpose_and_swiglu(device, data, shape):
    assert_right(BY_NAME["transpose"], (strided(data, shape, device),))
    assert_right(BY_NAME["swiglu"], (strided(data, (*shape[:-1], 2 * shape[-1]), device),))


@pytest.mark.parametrize(
    "function",
    [
        ok.copy,
        ok.silu,
        ok.softmax,
        ok.reverse,
        lambda x, **out: ok.cumsum(x, 0, **out),
        lambda x, **out: ok.sum(x, 0, **out),
        lambda x, **out: ok.interleave(x, x, **out),
    ],
    ids=["copy", "silu", "softmax", "reverse", "cumsum", "sum", "interleave"],
)
@given(data=st.data(), shape=shapes())
def test_out_with_any_strides_writes_only_its_elements(device, function, data, shape):
    x = strided(data, shape, device)
    expected = function(x)
    out = strided(data, tuple(expected.shape), device, may_expand=False)
    whole = out._base.clone()
    assert function(x, out=out) is out
    whole.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(expected)
    torch.testing.assert_close(out._base, whole)


@given(data=st.data(), shape=shapes())
def test_reverse_in_place(device, data, shape):
    x, dim = strided(data, shape, device, may_expand=False), dims(data, shape)
    expected = x.flip(dim)
    assert torch.equal(ok.reverse(x, dim, out=x), expected)


@given(data=st.data(), shape=shapes(max_rank=4))
def test_reshape_is_a_view_exactly_when_pytorchs_is(device, data, shape):
    x = strided(data, shape, device)
    cut = data.draw(st.integers(0, len(shape)))
    for new in [(-1,), (math.prod(shape[:cut]), 1, -1), shape[::-1], (*shape, 1)]:
        ours, theirs = ok.reshape(x, new), torch.reshape(x, new)
        assert torch.equal(ours, theirs)
        assert (ours.data_ptr() == x.data_ptr()) == (theirs.data_ptr() == x.data_ptr())


def test_promotion_follows_pytorch():
    def operands(dtype):
        return [torch.empty(shape, dtype=dtype, device="meta") for shape in ((), (2,))]

    tensors = [x for dtype in NUMBERS for x in operands(dtype)]
    for a in tensors:
        for b in [*tensors, True, 2, 2.5, 2j]:
            if (expected := torch.result_type(a, b)) in NUMBERS:
                assert ok.add(a, b).dtype == expected, (a, b)


@pytest.mark.parametrize(
    "first, second",
    [
        (torch.int32, torch.float16),
        (torch.uint8, torch.int8),
        (torch.bool, torch.float32),
        (torch.float64, torch.complex64),
        (torch.bfloat16, torch.float16),
    ],
)
def test_mixed_dtypes_give_pytorchs_values(device, first, second):
    a, b = random(300, dtype=first, device=device), random(300, dtype=second, device=device, seed=1)
    torch.testing.assert_close(ok.add(a, b), torch.add(a, b))


@pytest.mark.parametrize("bits", [32, 64])
@given(data=st.data())
def test_magic_division_is_exact(bits, data):
    largest = 2 ** (bits - 1) - 1
    divisor = data.draw(st.integers(1, largest))
    _, magic, shift = Index(bits).divisor(divisor).values
    last_multiple = largest // divisor * divisor
    assert magic < 2**bits
    for n in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, largest):
        assert ((n * magic >> bits) + n) % 2**bits >> shift == n // divisor


def test_dimensions_merge_where_every_tensor_allows():
    assert len(Space.of((4, 5, 6), (30, 6, 1), (30, 6, 1)).axes) == 1
    assert [axis.size for axis in Space.of((4, 5, 6), (30, 6, 1), (0, 0, 1)).axes] == [6, 20]
