"""`ok.accelerate` changes nothing but speed."""

import copy
import inspect
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import random
from integrations.small_models import (
    Calls,
    Mlp,
    X,
    assert_alike,
    block,
    kernels_run,
    mix,
    taken,
)
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opkiln as ok
from opkiln.integrations.interceptor import Interceptor


def test_large_calls_are_taken_and_small_ones_left():
    model, plain = ok.accelerate(block()), block()
    assert kernels_run(lambda: model(X[:4])) == set() and ok.acceleration_report(model) == []
    assert_alike(model, plain, X)
    assert kernels_run(lambda: model(X)) == taken(model) == {"softmax", "swiglu"}
    assert kernels_run(lambda: plain(X)) == set()
    left = {(d.module, d.op): d.reason for d in ok.acceleration_report(model) if not d.taken}
    assert left["0.a", "linear"] == "PyTorch is as fast"


@pytest.mark.parametrize(
    "op, function",
    [
        ("linear", lambda x: F.linear(x, x[0, 0], bias=x[0, 0, :, 0])),
        ("linear", lambda x: torch.addmm(x[0, 0, 0], x[0, 1], x[1, 1])),
        ("matmul", lambda x: x @ x[0, 0]),
        ("matmul", lambda x: x[0, 0].mm(x[0, 1])),
        ("softmax", lambda x: F.softmax(x, dim=1, dtype=torch.float32)),
        ("softmax", lambda x: torch.softmax(x, -1)),
        ("cumsum", lambda x: x.cumsum(dim=2)),
        ("sigmoid", torch.sigmoid),
        ("silu", F.silu),
        ("max_pool2d", lambda x: F.max_pool2d(x, 3, stride=2, padding=1, ceil_mode=True)),
        ("max_pool2d", lambda x: F.max_pool2d(x, 2, return_indices=True)[0]),
        ("attention", lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.1)),
        ("gelu", lambda x: F.gelu(x, approximate="tanh")),
        ("layer_norm", lambda x: F.layer_norm(x, [16], x[0, 0, 0], eps=0.1)),
        ("cross_entropy", lambda x: F.cross_entropy(x[0, 0], x[0, 1].argmax(1), reduction="none")),
        (None, lambda x: F.layer_norm(x, (16, 16))),
        (None, lambda x: F.cross_entropy(x[0, 0], x[0, 1].softmax(0, torch.float64).float())),
        (None, lambda x: F.silu(x.clone(), inplace=True)),
        (None, lambda x: x.softmax(1, torch.float64)),
        (None, lambda x: torch.addmm(x[0, 0, 0], x[0, 1], x[1, 1], beta=2)),
        (None, lambda x: torch.addmm(x[0, 0], x[0, 1], x[1, 1])),
    ],
)
@pytest.mark.parametrize("is_traced", [True, False])
def test_functions(always_wins, device, op, function, is_traced):
    model = ok.accelerate(Calls(function if is_traced else lambda x: function(x)))
    assert_alike(model, Calls(function), random(2, 3, 16, 16, device=device))
    assert taken(model) == {op} - {None}


@pytest.mark.parametrize(
    "norm, is_taken",
    [
        (partial(nn.RMSNorm, 512), True),
        (partial(nn.RMSNorm, 512, eps=1e-5), True),
        (partial(nn.RMSNorm, 512, elementwise_affine=False), False),
        (partial(nn.RMSNorm, (512, 512)), False),
        (partial(nn.RMSNorm, 512, dtype=torch.bfloat16), False),
        (partial(Calls, lambda x: torch.rms_norm(x, [512], x[0, 0])), True),
    ],
)
def test_pytorchs_own_rms_norm(norm, is_taken):
    model = ok.accelerate(norm())
    x = random(2, 512, 512, dtype=norm.keywords.get("dtype", torch.float32))
    x[1] *= 1e-3  # so that eps counts
    with torch.no_grad():
        torch.testing.assert_close(model(x), norm()(x))
    assert_alike(model, norm(), x[:1])
    assert taken(model) == ({"rms_norm"} if is_taken else set())


@torch.no_grad()
def test_descendants_are_disarmed_while_nothing_is_taken():
    model = ok.accelerate(nn.Sequential(nn.Sequential(Calls(mix))))
    model(X[:4])
    assert model[0][0]._compiled_call_impl is None
    assert kernels_run(lambda: copy.deepcopy(model[0])(X)) == {"softmax"}
    for _ in range(2):
        assert kernels_run(lambda: model(X)) == {"softmax"}
        assert kernels_run(lambda: model(X[:3])) == set()


@torch.no_grad()
def test_a_small_step_after_a_large_one_reaches_no_interceptor_below(monkeypatch):
    model, seen = ok.accelerate(nn.Sequential(Mlp(), Mlp()).eval()), []
    model(X), model(X[:1])
    real = Interceptor.__call__
    monkeypatch.setattr(Interceptor, "__call__", lambda *given: seen.append(1) or real(*given))
    model(X[:1])
    assert len(seen) == 1 and kernels_run(lambda: model(X)) == {"swiglu"}


def around(inner, before=lambda x: x):
    model = Calls(lambda x: inner(before(x)))
    model.inner = inner
    return ok.accelerate(model)


@torch.no_grad()
def test_an_encoder_that_decoding_steps_skip_stays_armed():
    model = around(Calls(mix), lambda tokens: X[tokens])
    model.encoder = ok.accelerate(Calls(mix))
    model(torch.tensor([1])), model(torch.tensor([2]))
    assert kernels_run(lambda: model.encoder(X)) == {"softmax"}
    assert kernels_run(lambda: model(torch.arange(1024))) == {"softmax"}


def test_a_small_input_that_grows_keeps_them_armed():
    model = around(Calls(mix), lambda x: x.repeat(256, 1))
    assert [kernels_run(lambda: model(X[:4])) for _ in range(3)] == [{"softmax"}] * 3


def test_small_calls_between_a_checkpoint_and_its_backward_change_nothing():
    model = around(Mlp())
    model.function = partial(checkpoint, model.inner, use_reentrant=False)
    loss = model(X).sum()
    model(X[:4]), model(X[:4])
    assert "swiglu" in kernels_run(loss.backward)


def test_a_wrong_call_gets_pytorchs_own_error(always_wins):
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
        ok.accelerate(nn.Linear(3, 4))(X)
    assert torch._C._len_torch_function_stack() == 0


def test_an_error_of_ours_is_no_reason(monkeypatch):
    monkeypatch.setattr("opkiln.ops.softmax.takeover.softmax", lambda *_: [][0])
    with pytest.raises(IndexError):
        ok.accelerate(Calls(mix))(X)


def test_a_checkpointed_module_may_meet_two_layouts():
    model, x = ok.accelerate(nn.Softmax(-1)), random(1024, 1024).requires_grad_()
    results = [checkpoint(model, each, use_reentrant=False) for each in (x, x.T, x)]
    assert "softmax_grad" in kernels_run(sum(y.square().sum() for y in results).backward)


@torch.no_grad()
def test_pytorchs_fast_paths_stay_on():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(512, 4, 32, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def forward(self, x, padding):
            return mix(self.encoder(x, src_key_padding_mask=padding).flatten(0, 1))

    plain, x = Pooled().eval(), random(2, 256, 512)
    model, padding = (
        ok.accelerate(copy.deepcopy(plain)),
        torch.arange(256) >= torch.tensor([[256], [8]]),
    )
    for _ in range(2):  # Only the fast path leaves zeros where the padding is.
        assert_close(model(x, padding), plain(x, padding), atol=1e-4, rtol=1e-4)
    assert taken(model) == {"softmax"}


def test_nested_and_sparse_tensors_stay_with_pytorch(always_wins):
    model, nested = ok.accelerate(nn.Linear(64, 4)), torch.nested.nested_tensor([X[:20], X[:30]])
    assert_close(model(nested)[0], F.linear(X[:20], model.weight, model.bias))
    assert taken(model) == set()
    model = ok.accelerate(Calls(torch.matmul))
    assert_close(model(X.T, X.to_sparse()), X.T @ X, atol=1e-3, rtol=1e-3)


def test_a_frozen_layer_saves_no_input_and_a_loss_no_logits(always_wins):
    layer, x = ok.accelerate(nn.Linear(64, 64).requires_grad_(False)), X.clone().requires_grad_()
    loss_of, labels = ok.accelerate(nn.CrossEntropyLoss()), X.argmax(1)
    logits = layer(hidden := x * 1)
    loss = loss_of(logits, labels)
    hidden.zero_(), logits.zero_()
    expected = F.cross_entropy(F.linear(x, layer.weight, layer.bias), labels)
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(expected, x))
    assert taken(layer) | taken(loss_of) == {"linear", "cross_entropy"}


@pytest.mark.filterwarnings("ignore")
def test_tools_that_look_at_types_or_copy_modules_find_the_plain_model():
    plain = nn.Sequential(nn.Linear(64, 512), nn.Softmax(1))
    model = ok.accelerate(copy.deepcopy(plain))
    expected = model(X)
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    quantized = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    assert isinstance(quantized[0], torch.ao.nn.quantized.dynamic.Linear)
    assert_close(torch.jit.script(model)(X), expected)

    nn.utils.parametrizations.weight_norm(model[0])
    twin = copy.deepcopy(model)
    twin[0].parametrizations.weight.original0.data.mul_(2)
    assert_close(model(X), expected)
    assert_close(twin(X), F.linear(X, 2 * plain[0].weight, plain[0].bias).softmax(1))

    for replica in (model[1]._replicate_for_data_parallel(), copy.copy(model[1])):
        replica.dim = 0
        assert_close(replica(X), X.softmax(0))


def test_a_part_that_is_restored_or_compiled_is_left_so():
    model, graphs = ok.accelerate(Mlp()), []
    ok.restore(model.act)
    assert "swiglu" not in kernels_run(lambda: model(X))
    model.act.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    model.act.forward = lambda x: x.tanh()
    assert_close(ok.accelerate(model)(X), model.c(model.a(X).tanh() * model.b(X)))
    assert len(graphs) == 1


def test_the_model_stays_what_it_was():
    model = block()
    before = repr(model), list(model.state_dict()), list(map(id, model.parameters()))
    signature, kinds = inspect.signature(model[0].forward), list(map(type, model.modules()))
    assert ok.accelerate(ok.accelerate(model)) is model
    model(X)
    assert (repr(model), list(model.state_dict()), list(map(id, model.parameters()))) == before
    assert inspect.signature(model[0].forward) == signature
    assert "swiglu" in kernels_run(lambda: copy.deepcopy(model)(X))
    assert list(map(type, model.modules())) == kinds and ok.restore(model) is model
    assert list(vars(model[0])) == list(vars(block()[0]))
    assert kernels_run(lambda: model(X)) == set()
    with pytest.raises(ok.OpkilnError, match=r"must be a torch\.nn\.Module, got function"):
        ok.accelerate(mix)


def test_a_pickle_holds_the_plain_model():
    model, saved = ok.accelerate(nn.Sequential(nn.Linear(64, 256), nn.Softmax(1))), io.BytesIO()
    expected = model(X)
    assert b"opkiln" not in pickle.dumps(model)
    torch.save(model, saved)
    saved.seek(0)
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.Softmax]):
        torch.testing.assert_close(torch.load(saved, weights_only=True)(X), expected)
    assert kernels_run(lambda: model(random(1024, 64).repeat(2, 1))) == {"softmax"}


def test_a_model_is_freed_without_the_collector(no_collector):
    model = ok.accelerate(block())
    model(X)
    weight = weakref.ref(model[0].a.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_checkpointing(always_wins, reentrant, where):
    def gradient(model):
        x = X[:32].clone().requires_grad_()
        model(x).square().sum().backward()
        return x.grad

    def pool(x):  # PyTorch's saves other tensors than ours
        return F.max_pool2d(mix(x)[None], 2)

    model = Calls(None)
    model.inner = inner = nn.Sequential(Mlp(), Calls(pool))
    function = inner if where == "around" else lambda x: pool(inner[0](x))
    model.function = partial(checkpoint, function, use_reentrant=reentrant)
    expected = gradient(model)
    torch.testing.assert_close(gradient(ok.accelerate(model)), expected)
    assert "swiglu" in taken(model)


@pytest.mark.filterwarnings("ignore")
def test_compilers_transforms_and_autocast_still_work():
    model, plain = ok.accelerate(block()), block()
    expected, rows = plain(X), {0: torch.export.Dim("rows")}
    for tool in (
        torch.compile(model, fullgraph=True, backend="aot_eager"),
        torch.export.export(model, (X,), dynamic_shapes=(rows,)).module(),
        torch.jit.trace(model, X),
        torch.fx.symbolic_trace(model),
        lambda x: torch.func.vmap(model)(x[None])[0],
    ):
        torch.testing.assert_close(tool(X), expected)
    torch.testing.assert_close(*(torch.func.jvp(m[0], (X,), (X,)) for m in (model, plain)))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(X), plain(X), atol=0.01, rtol=0.02)
