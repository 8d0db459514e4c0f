"""`ok.accelerate` and `ok.nn`."""

import copy
import gc
import inspect
import io
import pickle
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import random
from torch import nn
from torch.utils.checkpoint import checkpoint

import opkiln as ok
from opkiln.integrations import accelerate, wins


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(64, 512), nn.Linear(64, 512), nn.Linear(512, 64)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.c(self.act(self.a(x)) * self.b(x))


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


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def mix(x):
    return (x @ x.mT / 8).softmax(-1) @ x


def block():
    torch.manual_seed(0)
    return nn.Sequential(Mlp(), Calls(mix))


def taken(model):
    return {each.op for each in ok.acceleration_report(model) if each.taken}


def kernels_run(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {e.name.removeprefix("opkiln::") for e in profile.events() if "opkiln::" in e.name}


def assert_alike(ours, theirs, *inputs):
    results = []
    for model in (ours, theirs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        torch.manual_seed(0)
        y = model(*leaves)
        wanted = [*leaves, *model.parameters()]
        grad = random(*y.shape, device=y.device, dtype=y.dtype, seed=9)
        results.append((y, torch.autograd.grad(y, wanted, grad, allow_unused=True)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.fixture
def always_wins(monkeypatch):
    monkeypatch.setattr(wins, "why_not", lambda *_: None)
    monkeypatch.setattr(accelerate, "SMALLEST_ON_CPU", 0)
    monkeypatch.setattr(accelerate, "SMALLEST_ON_GPU", 0)


X = random(1024, 64)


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
        ("matmul", lambda x: x @ x),
        ("matmul", lambda x: x[0, 0].mm(x[0, 1])),
        ("softmax", lambda x: F.softmax(x, dim=1, dtype=torch.float32)),
        ("softmax", lambda x: torch.softmax(x, -1)),
        ("cumsum", lambda x: x.cumsum(dim=2)),
        ("sigmoid", torch.sigmoid),
        ("silu", F.silu),
        ("max_pool2d", lambda x: F.max_pool2d(x, 3, stride=2, padding=1, ceil_mode=True)),
        ("max_pool2d", lambda x: F.max_pool2d(x, 2, return_indices=True)[0]),
        ("attention", lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.1)),
        (None, lambda x: F.silu(x.clone(), inplace=True)),
        (None, lambda x: x.softmax(1, torch.float64)),
        (None, lambda x: torch.addmm(x[0, 0, 0], x[0, 1], x[1, 1], beta=2)),
        (None, lambda x: torch.addmm(x[0, 0], x[0, 1], x[1, 1])),
        (None, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
    ],
)
def test_functions(always_wins, device, op, function):
    model = ok.accelerate(Calls(function))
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


def around(inner, before=lambda x: x):
    model = Calls(lambda x: inner(before(x)))
    model.inner = inner
    return ok.accelerate(model)


@torch.no_grad()
def test_descendants_sleep_while_nothing_is_taken():
    model = around(nn.Sequential(Calls(mix)))
    for _ in range(2):
        model(X[:4]), model(X[:3])
        assert type(model.inner[0]).forward is Calls.forward
        assert kernels_run(lambda: copy.deepcopy(model.inner)(X)) == {"softmax"}
        assert b"opkiln" not in pickle.dumps(model.inner)
        assert kernels_run(lambda: model(X)) == {"softmax"}
    model(X[:4])
    assert type(ok.restore(model).inner[0]) is Calls


@torch.no_grad()
def test_an_encoder_that_decoding_steps_skip_stays_awake():
    model = around(Calls(mix), lambda tokens: X[tokens])
    model.encoder = ok.accelerate(Calls(mix))
    model(torch.tensor([1])), model(torch.tensor([2]))
    assert type(model.inner).forward is Calls.forward
    assert kernels_run(lambda: model.encoder(X)) == {"softmax"}
    assert kernels_run(lambda: model(torch.arange(1024))) == {"softmax"}


def test_a_small_input_that_grows_keeps_them_awake():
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


@pytest.mark.parametrize("kind", [Mlp, Functional, Chunked, Reused, Branching])
def test_swiglu_is_found_by_its_structure(kind):
    plain = kind()
    model = ok.accelerate(copy.deepcopy(plain))
    assert_alike(model, plain, X)
    assert ("swiglu" in taken(model)) == (kind not in (Reused, Branching))


@torch.no_grad()
def test_a_forward_that_writes_to_its_input_still_does():
    class Residual(Mlp):
        def forward(self, x):
            x += self.c(self.act(self.a(x)) * self.b(x))
            return x

    x = X.clone()
    assert ok.accelerate(Residual())(x) is x


def as_in_llama(self, x):
    dtype = x.dtype
    x = x.to(torch.float32)
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
    return self.w * x.to(dtype)


def cast_last(self, x):
    y = x.float()
    return (torch.rsqrt(self.eps + torch.mean(y * y, dim=-1, keepdim=True)) * y * self.w).type_as(x)


def never_cast_back(self, x):
    x = x.float()
    return x * (x.square().mean(-1, True) + self.eps).rsqrt() * self.w


def norm_module(forward):
    module = type("Norm", (nn.Module,), {"forward": forward})()
    module.w, module.eps = nn.Parameter(random(512)), 0.5
    return module


@pytest.mark.parametrize(
    "forward, is_found",
    [
        (as_in_llama, True),
        (cast_last, True),
        (lambda self, x: x * ((x**2).mean(-1, True) + 1e-3).rsqrt() * self.w, True),
        (never_cast_back, False),
        (lambda self, x: x * ((x**2).mean(0, True) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**4).mean(-1, True) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1, True) + self.eps).rsqrt() * (1 + self.w), False),
        (lambda self, x: 2 * x * ((x**2).mean(-1, True) + self.eps).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1, True) + self.w**2).rsqrt() * self.w, False),
        (lambda self, x: x * ((x**2).mean(-1, True) + self.eps).rsqrt() * self.eps, False),
    ],
)
def test_rms_norm_is_found_by_its_structure(always_wins, device, forward, is_found):
    plain = norm_module(forward).to(device)
    model = ok.accelerate(copy.deepcopy(plain))
    for eps in (0.5, 2.0):
        model.eps = plain.eps = eps
        assert_alike(model, plain, random(512, 512, device=device))
    assert taken(model) == ({"rms_norm"} if is_found else set())


def test_a_norm_of_mixed_dtypes_stays_with_pytorch():
    model, x = ok.accelerate(norm_module(as_in_llama)), random(64, 512)
    assert kernels_run(lambda: model(x)) == {"rms_norm"}
    assert torch.equal(model(x.bfloat16()), as_in_llama(model, x.bfloat16()))


def test_a_hooked_or_replaced_activation_is_not_skipped():
    model, seen = ok.accelerate(Mlp()), []
    with model.act.register_forward_hook(lambda *_: seen.append("act")):
        model(X)
    with model.a.register_forward_hook(lambda *_: seen.append("a")):
        assert "swiglu" in kernels_run(lambda: model(X))
    assert seen == ["act", "a"]
    model.act = nn.ReLU()
    torch.testing.assert_close(model(X), model.c(model.a(X).relu() * model.b(X)))


def test_the_model_stays_what_it_was():
    model = block()
    before = repr(model), list(model.state_dict()), list(map(id, model.parameters()))
    signature, kinds = inspect.signature(model[0].forward), list(map(type, model.modules()))
    assert ok.accelerate(ok.accelerate(model)) is model
    model(X)
    assert (repr(model), list(model.state_dict()), list(map(id, model.parameters()))) == before
    assert inspect.signature(model[0].forward) == signature
    assert "swiglu" in kernels_run(lambda: copy.deepcopy(model)(X))
    assert ok.restore(model) is model and list(map(type, model.modules())) == kinds
    assert kernels_run(lambda: model(X)) == set()
    with pytest.raises(ok.OpkilnError, match=r"must be a torch\.nn\.Module, got function"):
        ok.accelerate(mix)


def test_a_pickle_holds_the_plain_model():
    model, saved = ok.accelerate(nn.Sequential(nn.Linear(64, 256), nn.Softmax(1))), io.BytesIO()
    expected = model(X)
    assert b"opkiln" not in pickle.dumps(model)
    torch.save(model, saved)
    saved.seek(0)
    torch.testing.assert_close(torch.load(saved, weights_only=False)(X), expected)


def test_a_model_is_freed_without_the_collector():
    model = ok.accelerate(block())
    model(X)
    weight = weakref.ref(model[0].a.weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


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


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize(
    "name, arguments",
    [("Linear", (12, 5)), ("MaxPool2d", (3, 2, 1)), ("Softmax", (2,)), ("Softmax", ())],
)
def test_modules_stand_in_for_pytorchs(device, name, arguments):
    ours, theirs = (getattr(of, name)(*arguments).to(device) for of in (ok.nn, nn))
    ours.load_state_dict(theirs.state_dict())
    x = random(2, 3, 9, 12, device=device)
    assert_alike(pickle.loads(pickle.dumps(ours)), theirs, x)
    assert isinstance(ours, type(theirs)) and kernels_run(lambda: ours(x))


def test_gated_modules():
    a, b = X.chunk(2, -1)
    for ours, expected in [(ok.nn.SwiGLU(), F.silu(a) * b), (ok.nn.GEGLU(), a * F.gelu(b))]:
        torch.testing.assert_close((ours(X), ours(a, b)), (expected, expected))
