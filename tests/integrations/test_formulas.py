"""Operators that models spell out are found by what they compute."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import random
from integrations.small_models import (
    Calls,
    Mlp,
    X,
    as_in_llama,
    assert_alike,
    kernels_run,
    norm_module,
    taken,
)
from torch import nn
from torch.testing import assert_close

import opkiln as ok


class Functional(Mlp):
    def forward(self, x):
        return self.c(self.b(x) * F.silu(self.a(x)))


class Chunked(Mlp):
    def forward(self, x):
        gate, up = self.a(x).chunk(2, dim=-1)
        return up * self.act(gate)


class Reused(Mlp):
    def forward(self, x):
        gate = self.act(self.a(x))
        return self.c(gate * self.b(x) + gate)


class Branching(Mlp):
    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x)) if self.training else x


@pytest.mark.parametrize("kind", [Mlp, Functional, Chunked, Reused, Branching])
def test_swiglu_is_found_by_its_structure(kind):
    plain = kind()
    model = ok.accelerate(copy.deepcopy(plain))
    assert_alike(model, plain, X)
    assert ("swiglu" in taken(model)) == (kind is not Reused)


@torch.no_grad()
def test_a_forward_that_writes_to_its_input_still_does():
    class Residual(Mlp):
        def forward(self, x):
            x += self.c(self.act(self.a(x)) * self.b(x))
            return x

    x = X.clone()
    assert ok.accelerate(Residual())(x) is x


class Overwriting(nn.Module):
    def __init__(self, gate):
        super().__init__()
        self.gate, self.up = gate, nn.LeakyReLU(0.5, inplace=True)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


@torch.no_grad()
@pytest.mark.parametrize("gate", [nn.Identity(), Calls(lambda x: x[:] if x.dim() else x)])
def test_nothing_is_fused_across_a_write_in_place(gate):
    assert_close(ok.accelerate(Overwriting(gate))(X.clone()), F.silu(X) * F.leaky_relu(X, 0.5))


def _tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


@pytest.mark.parametrize(
    "op, function",
    [
        ("gelu", _tanh_gelu),
        ("gelu", lambda x: x * 0.5 * (1 + (x * 0.7978845608 * (1 + 0.044715 * x * x)).tanh())),
        ("gelu", lambda x: _tanh_gelu(x + 1) * 3),
        ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
        ("silu", lambda x: x / (1 + torch.exp(-x))),
        (None, partial(_tanh_gelu, cubic=0.0447)),
        (None, lambda x: x / (1 + torch.exp(-1.702 * x))),
        (None, lambda x: x / (1 + torch.exp(-x.clamp(-20, 20)))),
        (None, lambda x: x[..., :40] / (1 + torch.exp(-x[..., :40]))),
    ],
)
def test_activations_in_their_spellings(device, op, function):
    model = ok.accelerate(Calls(function))
    assert_alike(model, Calls(function), 4 * random(128, 64, device=device))
    assert taken(model) == {op} - {None}


def _by_halves(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin


def _by_pairs(x, cos, sin):
    return torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2) * sin + cos * x


def _partly(x, cos, sin):
    width = cos.shape[-1]
    return torch.cat([_by_halves(x[..., :width], cos, sin), x[..., width:] * 2], -1)


def _backwards(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((second, -first), -1) * sin


@pytest.mark.parametrize("turn", [_by_halves, _by_pairs, _partly, _backwards])
def test_rotary_embeddings_in_a_helper_of_a_forward_that_branches(monkeypatch, device, turn):
    class Attention(nn.Module):
        def forward(self, x):
            tables = random(2, 5, 8 if turn is _partly else 16, device=x.device)
            return helper(x, *tables) if x.dim() == 3 else x  # noqa: F821

    monkeypatch.setitem(globals(), "helper", turn)
    model, x = ok.accelerate(Attention()), random(128, 5, 16, device=device)
    assert_alike(model, Attention(), x)
    assert taken(model) == (set() if turn is _backwards else {"rope"})
    monkeypatch.setitem(globals(), "helper", lambda x, cos, sin: -x)
    assert torch.equal(model(x), -x)


def cast_last(self, x):
    y = x.float()
    return (torch.rsqrt(self.eps + torch.mean(y * y, dim=-1, keepdim=True)) * y * self.w).type_as(x)


def never_cast_back(self, x):
    x = x.float()
    return x * (x.square().mean(-1, True) + self.eps).rsqrt() * self.w


@pytest.mark.parametrize(
    "forward, is_found",
    [
        (as_in_llama, True),
        (cast_last, True),
        (lambda self, x: x * ((x**2).mean(-1, True) + 1e-3).rsqrt() * self.w, True),
        (never_cast_back, True),
        (lambda self, x: x * ((x**2).mean(0, True) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**4).mean(-1, True) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1, True) + self.eps).rsqrt() * (1 + self.w), True),
        (lambda self, x: 2 * x * ((x**2).mean(-1, True) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(1, True) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1, True) + self.w**2).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1, True) + self.eps).rsqrt() * self.eps, False),
    ],
)
def test_rms_norm_is_found_by_its_structure(device, forward, is_found):
    plain = norm_module(forward).to(device)
    model = ok.accelerate(copy.deepcopy(plain))
    for eps in (0.5, 2.0):
        model.eps = plain.eps = eps
        assert_alike(model, plain, random(512, 512, device=device))
    assert taken(model) == ({"rms_norm"} if is_found else set())


@pytest.mark.parametrize("forward", [as_in_llama, never_cast_back])
def test_a_norm_whose_result_is_wider_than_its_input_stays_with_pytorch(forward):
    model, x = ok.accelerate(norm_module(forward)), random(64, 512)
    assert kernels_run(lambda: model(x)) == {"rms_norm"}
    assert torch.equal(model(x.bfloat16()), forward(model, x.bfloat16()))


def test_a_residual_may_be_added_in_place_after_a_16_bit_norm():
    def gradient(norm):
        x = random(64, 512, dtype=torch.bfloat16).requires_grad_()
        hidden = x * 1
        hidden += norm(hidden)
        return torch.autograd.grad(hidden.square().sum(), x)

    plain = norm_module(as_in_llama).bfloat16()
    model = ok.accelerate(copy.deepcopy(plain))
    assert_close(gradient(model), gradient(plain), atol=0.2, rtol=0.05)
    assert taken(model) == {"rms_norm"}


def test_a_hooked_or_replaced_activation_is_not_skipped():
    model, seen = ok.accelerate(Mlp()), []
    with model.act.register_forward_hook(lambda *_: seen.append("act")):
        model(X)
    with model.a.register_forward_hook(lambda *_: seen.append("a")):
        assert "swiglu" in kernels_run(lambda: model(X))
    assert seen == ["act", "a"]
    model.act = nn.ReLU()
    torch.testing.assert_close(model(X), model.c(model.a(X).relu() * model.b(X)))


def test_a_patched_forward_or_function_is_obeyed(monkeypatch):
    model = ok.accelerate(Mlp())
    assert "swiglu" in kernels_run(lambda: model(X))
    with monkeypatch.context() as patch:
        patch.setattr(model.act, "forward", torch.tanh)
        assert_close(model(X), model.c(model.a(X).tanh() * model.b(X)))
    vars(model.act).pop("forward", None)
    for target, name in [(nn.SiLU, "forward"), (F, "silu")]:
        with monkeypatch.context() as patch:
            patch.setattr(target, name, lambda *given, inplace=False: given[-1].cos())
            assert_close(model(X), model.c(model.a(X).cos() * model.b(X)))
    assert "swiglu" in kernels_run(lambda: model(X))
    model.forward = lambda x: -x
    assert torch.equal(model(X), -X)


def test_a_forward_with_effects_runs_once_for_each_call():
    class Counting(Mlp):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return F.silu(x) * x.cos()

    class Optional(Mlp):
        def forward(self, x):
            found = self.a(x)
            return x if found is None else F.silu(found) * x

    counting, optional = ok.accelerate(Counting()), Optional()
    counting(X), counting(X)
    optional.a = Calls(lambda x: print(end=""))
    assert counting.calls == 2 and ok.accelerate(optional)(X) is X


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 0, 1)])
def test_a_norm_keeps_the_layout_of_its_input(order):
    plain, back = norm_module(as_in_llama), [order.index(dim) for dim in range(3)]
    model, x = ok.accelerate(copy.deepcopy(plain)), random(3, 4, 512)
    x = x.permute(order).contiguous().permute(back)
    assert_alike(model, plain, x)
    assert model(x).stride() == plain(x).stride() and taken(model) == {"rms_norm"}


def _advance(state):
    state.scale = 5.0


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, state: (state.scale, self.advance(state), _tanh_gelu(x))[::2],
        lambda self, x, state: (state.node, _tanh_gelu(x)),
        lambda self, x, state: (self.function == F.gelu, _tanh_gelu(x)),
        lambda self, x, state: (self.advance.__class__.__name__ == "Calls", _tanh_gelu(x)),
    ],
)
def test_what_a_proxy_would_get_wrong_is_not_traced_wrongly(forward):
    plain = type("Reader", (nn.Module,), {"forward": forward})()
    plain.advance, plain.function = Calls(_advance), F.gelu
    model = ok.accelerate(copy.deepcopy(plain))
    assert_close(*(each(X, SimpleNamespace(scale=2.0, node=3)) for each in (model, plain)))


def test_a_child_may_be_called_self():
    plain = norm_module(lambda self, x: _tanh_gelu(self.self(x, x)) * self.w)
    plain.self = Calls(torch.add)
    assert_alike(model := ok.accelerate(copy.deepcopy(plain)), plain, random(8, 512))
    assert taken(model) == {"gelu"}
