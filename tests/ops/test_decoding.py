"""The fused kernels of a decoding step, on a simulated card with every access checked."""

import pytest
import torch
import torch.nn.functional as F
from helpers import random
from plans import resources

import opkiln as ok
from opkiln.backends.checking import checking
from opkiln.backends.cuda.compiler import compile_kernel
from opkiln.ops import decoding
from opkiln.ops.decoding import Layer, Norm
from opkiln.ops.decoding.arguments import Arguments
from opkiln.workbench.support.cards import simulating

FULL = pytest.mark.full
DTYPES = [torch.bfloat16, *(pytest.param(d, marks=FULL) for d in (torch.float16, torch.float32))]
ACTIVATIONS = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


@pytest.fixture(params=[90, pytest.param(80, marks=FULL), pytest.param(0, marks=pytest.mark.gpu)])
def make(request):
    """Make random tensors for a card of this architecture with 8 SMs, or for the real one."""
    seeds, device = iter(range(1000)), "cpu" if request.param else "cuda"
    with simulating(request.param or None, 8), checking() as reports:
        yield lambda dtype, *shape: random(*shape, dtype=dtype, device=device, seed=next(seeds))
    assert not [str(finding) for report in reports for finding in report.findings]


def assert_close(got, expected):
    """Each element may be off by a few roundings of itself and of a typical element."""
    eps = max(torch.finfo(got.dtype).eps, 1e-6)
    bound = 3 * eps * (expected.abs() + expected.square().mean().sqrt())
    assert got.shape == expected.shape and ((got - expected).abs() <= bound).all()


def normalized(x, norm):
    x = x.double()
    if norm.weight is None:
        return x
    unit = (F.layer_norm if norm.is_centered else F.rms_norm)(x, x.shape[-1:], eps=norm.eps)
    return unit * (norm.weight.double() + norm.offset) + (0 if norm.bias is None else norm.bias)


def applied(layer, x):
    return x @ layer.weight.double().T + (0 if layer.bias is None else layer.bias)


def layers_of(make, dtype, depth, *widths):
    biases = [make(dtype, n) if at % 2 == 0 else None for at, n in enumerate(widths)]
    return list(map(Layer, (make(dtype, n, depth) / depth**0.5 for n in widths), biases))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows, depth", [(1, 2104), (5, 72), pytest.param(13, 2200, marks=FULL)])
def test_three_layers_share_a_norm(make, dtype, rows, depth):
    x, layers = make(dtype, rows, depth) + 8, layers_of(make, dtype, depth, 130, 7, 32)
    weight, bias = make(dtype, depth), make(dtype, depth)
    for norm in (Norm(weight, None, 0.5, 1.0), Norm(weight, bias, 1e-5, 0.0, True)):
        for got, layer in zip(decoding.project(x, norm, layers), layers, strict=True):
            assert_close(got, applied(layer, normalized(x, norm)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_gate_and_a_residual(make, dtype, name):
    x, residual = make(dtype, 3, 40), make(dtype, 3, 21)
    gate, up = layers_of(make, dtype, 40, 21, 21)
    expected = ACTIVATIONS[name](applied(gate, x.double()))
    (got,) = decoding.project(x, Norm(), [gate, up], name, is_gated=True)
    assert_close(got, expected * applied(up, x.double()))
    (got,) = decoding.project(x, Norm(), [gate], name, residual=residual)
    assert_close(got, expected + residual)


@pytest.mark.parametrize("dtype", DTYPES)
def test_weights_may_be_transposed_or_misaligned(make, dtype):
    x = make(dtype, 2, 301)[:, 5:]
    for weight in (make(dtype, 296, 37).T, make(dtype, 37, 297)[:, 1:]):
        (got,) = decoding.project(x, Norm(), [Layer(weight, None)])
        assert_close(got, x.double() @ weight.double().T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_norm_alone(make, dtype):
    x, residual = make(dtype, 3, 4200) + 8, make(dtype, 3, 4200)
    norm = Norm(make(dtype, 4200), make(dtype, 4200), 1e-5, 0.0, True)
    assert_close(decoding.normalize(x, norm, residual), normalized(x, norm) + residual)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sequences, heads, key_heads, size, turned, length, softcap",
    [
        (1, 2, 1, 24, 24, 0, 0.0),
        (2, 2, 2, 32, 16, 1100, 0.0),
        (3, 8, 2, 32, 0, 300, 1.5),
        pytest.param(2, 6, 2, 80, 32, 512, 0.0, marks=FULL),
        pytest.param(1, 2, 1, 256, 256, 130, 0.0, marks=FULL),
    ],
)
def test_attention_appends_to_the_cache(
    make, dtype, sequences, heads, key_heads, size, turned, length, softcap
):
    new = make(dtype, sequences, heads + 2 * key_heads, size).split([heads, *[key_heads] * 2], 1)
    norms = Norm(make(dtype, size), None, 1e-3), Norm()
    tables = tuple(make(dtype, sequences, turned) / 2 for _ in "cs") if turned else None
    cache = tuple(make(dtype, sequences, key_heads, length + 9, size) for _ in "kv")
    for each in cache:
        each[:, :, length:] = torch.nan
    mask = make(dtype, sequences, length + 9) > -0.5
    mask[-1, : length * 2 // 3], mask[:, length] = False, True
    tickets = mask.new_zeros(sequences * heads, dtype=torch.int32)

    q, k = (normalized(x, norm).cpu() for x, norm in zip(new, norms, strict=False))
    if tables:
        q, k = (ok.rope(x, *(each[:, None].double().cpu() for each in tables)) for x in (q, k))
    before = [each.clone() for each in cache]
    at = tickets.new_tensor([length], dtype=torch.long)
    got = decoding.attend(new, norms, tables, cache, at, mask, tickets, 0.1, softcap)

    for after, old, added in zip(cache, before, (k, new[2].double().cpu()), strict=True):
        assert_close(after[:, :, length].cpu(), added)
        assert after[:, :, :length].equal(old[:, :, :length])
        assert after[:, :, length + 1 :].isnan().all()
    keys, values = (
        each[:, :, : length + 1].double().cpu().repeat_interleave(heads // key_heads, 1)
        for each in cache
    )
    scores = torch.einsum("bhd,bhkd->bhk", q, keys) * 0.1
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    weights = scores.masked_fill(~mask[:, None, : length + 1].cpu(), -torch.inf).softmax(-1)
    assert_close(got.cpu(), torch.einsum("bhk,bhkd->bhd", weights, values))
    assert not tickets.any()


@pytest.mark.parametrize("arch", [90, *(pytest.param(a, marks=FULL) for a in (80, 89, 120))])
def test_a_llama_step_compiles_and_two_launches_fit_an_sm(arch, monkeypatch):
    launches = []
    monkeypatch.setattr(Arguments, "launch", lambda _, step: launches.append(step))
    x, heads, cache = (torch.empty(1, *s).bfloat16() for s in [(2048,), (8, 64), (8, 256, 64)])
    norm, flags = Norm(x[0]), torch.empty(1, 256, dtype=torch.bool)
    decoding.project(x, norm, [Layer(x, None)])
    decoding.normalize(x, norm)
    decoding.attend((heads,) * 3, (Norm(),) * 2, None, (cache,) * 2, flags, flags, flags, 1.0)
    assert len(launches) == 3
    for launch in launches:
        registers, stack = resources(compile_kernel(launch.source, arch))
        assert stack <= 32 and 2 * registers * launch.block[0] <= 65536, launch.source.entry
