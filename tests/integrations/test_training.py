"""Training steps of models from `transformers`: blocks, losses, adapters and compiling."""

import copy
import functools
import inspect
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import random
from integrations.small_models import kernels_run, taken
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import opkiln as ok
from opkiln.integrations import casts, residuals, rewriting, rules
from opkiln.integrations.backend import backend
from opkiln.ops.glu import takeover as glu
from opkiln.ops.residual_norm import takeover as residual

tf = pytest.importorskip("transformers")

FULL = pytest.mark.full
SIZES = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 99}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TOKENS = torch.randint(3, 99, (2, 6), generator=torch.Generator().manual_seed(0))


def built(name, device="cpu", **settings):
    kind = getattr(tf, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES | settings)).to(device).eval()


def step(model, autocast=None, **keywords):
    model.zero_grad()
    tokens = TOKENS.to(next(model.parameters()).device)
    torch.manual_seed(1)
    with torch.autocast(tokens.device.type, autocast, enabled=bool(autocast)):
        result = model(tokens, **{"labels": tokens} | keywords)
    result[0].backward()
    grads = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return result, torch.cat(grads).float()


def assert_same_step(model, plain, tolerance=1e-4, **keywords):
    (ours, our_grads), (theirs, their_grads) = (step(m, **keywords) for m in (model, plain))
    assert_close(ours[0], theirs[0], rtol=tolerance, atol=0)
    assert (our_grads - their_grads).norm() <= tolerance * their_grads.norm()
    return ours, theirs


@pytest.mark.parametrize(
    "name, found",
    [
        ("LlamaForCausalLM", {"rms_norm", "rope", "swiglu"}),
        ("GPT2LMHeadModel", {"layer_norm", "gelu"}),
        ("BertForMaskedLM", {"layer_norm", "gelu"}),
        pytest.param("Qwen3ForCausalLM", {"rms_norm", "rope", "swiglu"}, marks=FULL),
        pytest.param("GemmaForCausalLM", {"rms_norm", "rope", "gelu"}, marks=FULL),
        pytest.param("Phi3ForCausalLM", {"rms_norm", "rope", "swiglu"}, marks=FULL),
        pytest.param("GPTNeoXForCausalLM", {"layer_norm", "rope", "gelu"}, marks=FULL),
    ],
)
@pytest.mark.parametrize("fused", [False, True])
def test_a_familys_layers_are_found(always_wins, device, name, found, fused):
    plain = built(name, device, **({} if "Llama" in name or "Qwen" in name else {"head_dim": 64}))
    model = ok.accelerate(copy.deepcopy(plain), fused_loss=fused)
    for _ in range(2):
        ours, theirs = assert_same_step(model, plain)
    assert taken(model) >= {*found, "attention", "linear", "linear_" * fused + "cross_entropy"}
    assert_close(ours.logits, None if fused else theirs.logits, atol=1e-4, rtol=1e-4)
    assert model(TOKENS.to(device)).logits.shape == (2, 6, 99)


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": TOKENS.flip(1).contiguous()},
        {"labels": TOKENS.masked_fill(TOKENS % 2 == 0, -100), "return_dict": False},
        {"attention_mask": torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])},
    ],
)
def test_the_fused_loss_takes_what_transformers_loss_takes(keywords):
    plain = built("LlamaForCausalLM")
    model = ok.accelerate(copy.deepcopy(plain), fused_loss=True)
    ours, _ = assert_same_step(model, plain, **keywords)
    assert "linear_cross_entropy" in taken(model)
    assert ours[1] is None if type(ours) is tuple else ours.logits is None


@pytest.mark.parametrize("why", ["capped", "hooked", "own loss"])
def test_logits_that_are_used_for_more_than_the_loss_are_made(why):
    plain = built("Gemma2ForCausalLM" if why == "capped" else "LlamaForCausalLM")
    if why == "hooked":
        plain.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    if why == "own loss":
        plain.loss_function = lambda logits, **_: logits.square().mean()
    model = ok.accelerate(copy.deepcopy(plain), fused_loss=True)
    ours, theirs = assert_same_step(model, plain)
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    (decision,) = (d for d in ok.acceleration_report(model) if d.op == "linear_cross_entropy")
    assert not decision.taken and decision.reason


def test_logits_that_the_model_overwrites_reach_the_loss_so():
    class Masking(tf.LlamaForCausalLM):
        def forward(self, tokens, labels):
            logits = self.lm_head(self.model(tokens)[0])
            logits[..., :50] = -1.0
            return self.loss_function(logits, labels, 99), logits

    plain = Masking(built("LlamaForCausalLM").config)
    assert_same_step(ok.accelerate(copy.deepcopy(plain), fused_loss=True), plain)


def test_the_fused_loss_needs_a_model_of_transformers():
    with pytest.raises(ok.OpkilnError, match="fused_loss needs a model of transformers"):
        ok.accelerate(torch.nn.Linear(2, 2), fused_loss=True)


def test_a_trainers_wrapper_around_forward_keeps_the_fused_loss():
    plain = built("LlamaForCausalLM")
    model = ok.accelerate(copy.deepcopy(plain), fused_loss=True)
    model.forward = functools.partial(type(model).forward, model)
    assert assert_same_step(model, plain)[0].logits is None


@pytest.fixture
def as_on_a_gpu(monkeypatch, always_wins, device):
    """Take the fusions that only a GPU has, at any size. Without one, they are simulated."""
    for module in (casts, residuals):
        monkeypatch.setattr(module, "GPU_BOUND", 0)
    if device.type != "cpu":
        return
    real, fusions = rules.why_not, (residual.AROUND_NORM, glu.WITH_LINEAR)

    def why_not(takeover, device, layouts, situation, *options):
        if takeover not in fusions:
            return real(takeover, device, layouts, situation, *options)
        infos = [each and rules.TensorInfo(tuple(each[0]), *each[1:]) for each in layouts]
        reason = takeover.why_not(rules.Situation(False, True, *situation), *infos, *options)
        return None if reason == glu.TOO_SMALL else reason

    monkeypatch.setattr(rules, "why_not", why_not)
    simulated = functools.partial(residual.residual_norm, backend="cuda")
    monkeypatch.setattr(residual, "residual_norm", simulated)


@pytest.mark.parametrize(
    "name, dtype, autocast",
    [
        ("GPT2LMHeadModel", torch.float32, torch.bfloat16),
        ("LlamaForCausalLM", torch.bfloat16, None),
        pytest.param("BertForMaskedLM", torch.float32, torch.bfloat16, marks=FULL),
        pytest.param("LlamaForCausalLM", torch.float32, torch.bfloat16, marks=FULL),
    ],
)
def test_norms_join_their_residual_sums_and_casts(as_on_a_gpu, device, name, dtype, autocast):
    plain = built(name, device).to(dtype)
    model = ok.accelerate(copy.deepcopy(plain))
    assert_same_step(model, plain, 0.03, autocast=autocast)
    assert taken(model) >= {"residual_norm", "swiglu_linear" if "Llama" in name else "gelu"}

    # What a user can reach has its whole gradient.
    def of_hidden_states(model):
        tokens = TOKENS.to(device)
        with torch.autocast(tokens.device.type, autocast, enabled=bool(autocast)):
            result = model(tokens, labels=tokens, output_hidden_states=True)
        return torch.stack(torch.autograd.grad(result.loss, result.hidden_states)).float()

    ours, theirs = map(of_hidden_states, (model, plain))
    assert ((ours - theirs).flatten(1).norm(dim=1) < 0.05 * theirs.flatten(1).norm(dim=1)).all()


@pytest.mark.parametrize("reentrant", [pytest.param(False, marks=FULL), True])
def test_checkpointing_draws_the_same_dropout(as_on_a_gpu, device, reentrant):
    whole = ok.accelerate(built("BertForMaskedLM", device, num_hidden_layers=1).train())
    checkpointed = copy.deepcopy(whole)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(2):
        assert_same_step(checkpointed, whole)
    assert "residual_norm" in taken(checkpointed)


@pytest.mark.parametrize("is_first", [False, True])
def test_lora(always_wins, is_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    plain, model = adapted(built("LlamaForCausalLM")), built("LlamaForCausalLM")
    model = (
        adapted(ok.accelerate(model))
        if is_first
        else ok.accelerate(adapted(model), fused_loss=True)
    )
    assert_same_step(model, plain)
    assert taken(model) >= {
        "rms_norm",
        "rope",
        "swiglu",
        *["linear_cross_entropy"] * (not is_first),
    }


def test_generate_is_a_method_like_any_other(no_collector):
    plain = built("LlamaForCausalLM")
    expected = plain.generate(TOKENS, max_new_tokens=3)
    assert torch.equal(
        ok.accelerate(copy.deepcopy(plain)).generate(TOKENS, max_new_tokens=3), expected
    )
    model = ok.accelerate(copy.deepcopy(plain))
    rewriting._traces.clear()  # Tracing must leave no cycle that holds the model either.
    model.generate(TOKENS, max_new_tokens=1)
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert "generate" in {each.op for each in ok.acceleration_report(model)}
    assert b"opkiln" not in pickle.dumps(model)
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


def test_the_compile_backend_reads_logits_before_they_are_widened(always_wins, monkeypatch):
    eager, graphs = torch._dynamo.lookup_backend("aot_eager"), []
    instead = lambda *_: lambda graph, inputs: graphs.append(graph.code) or eager(graph, inputs)  # noqa: E731
    monkeypatch.setattr("opkiln.core.torch_private.InductorBackend", instead)

    def loss_of(x, weight):
        with torch.autocast("cpu", torch.bfloat16):
            logits = F.linear(F.gelu(x), weight)
        return F.cross_entropy(logits.float().view(-1, 99), TOKENS.flatten())

    inputs = (random(2, 6, 16).requires_grad_(), random(99, 16).requires_grad_())
    compiled = torch.compile(loss_of, backend=backend)
    results = [(y := f(*inputs), torch.autograd.grad(y, inputs)) for f in (compiled, loss_of)]
    assert_close(*results, atol=0.01, rtol=0.02)
    assert kernels_run(lambda: compiled(*inputs)) == {"linear", "cross_entropy"}
    assert ".float()" not in graphs[0]


@pytest.mark.gpu
def test_the_compile_backend_trains_a_model(always_wins):
    plain = built("GPT2LMHeadModel", "cuda", num_hidden_layers=1)
    model = torch.compile(copy.deepcopy(plain), backend=backend)
    assert_same_step(model, plain, 0.03, autocast=torch.bfloat16)
    run = kernels_run(lambda: step(model, torch.bfloat16))
    assert run >= {"attention", "attention_grad", "linear", "cross_entropy"} and "gelu" not in run


@FULL
def test_the_compile_backend_is_found_by_its_name(always_wins):
    def function(q):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q).relu()

    compiled = torch.compile(function, backend="opkiln", options={"max_autotune": False})
    for length in (5, 9, 12):
        assert_close(compiled(q := torch.randn(1, 2, length, 16)), function(q))
    assert kernels_run(lambda: compiled(q)) == {"attention"}


def test_a_hook_on_a_norms_result_sees_its_whole_gradient(as_on_a_gpu, device):
    def seen_by_hook(model):
        tokens, seen = TOKENS.to(device), []
        with torch.autocast(device.type, torch.bfloat16):
            result = model(tokens, labels=tokens, output_hidden_states=True)
        result.hidden_states[1].register_hook(seen.append)
        loss = result.loss
        del result
        loss.backward()
        return seen[0]

    plain = built("BertForMaskedLM", device)
    model = ok.accelerate(copy.deepcopy(plain))
    ours, theirs = map(seen_by_hook, (model, plain))
    assert (ours - theirs).norm() < 0.03 * theirs.norm() and "residual_norm" in taken(model)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", pytest.param("LlamaForCausalLM", marks=FULL)])
def test_a_gradient_penalty(as_on_a_gpu, device, name):
    def of_penalty(model):
        tokens, weights = TOKENS.to(device), list(model.parameters())
        with torch.autocast(device.type, torch.bfloat16), sdpa_kernel(SDPBackend.MATH):
            loss = model(tokens, labels=tokens).loss
        first = torch.autograd.grad(loss, weights, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), weights)
        return torch.cat([each.flatten() for each in second])

    plain = built(name, device, num_hidden_layers=1)
    model = ok.accelerate(copy.deepcopy(plain))
    ours, theirs = map(of_penalty, (model, plain))
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
    assert taken(model) >= {"linear", "residual_norm"} and "attention" not in taken(model)
