"""`generate` on a recorded step. On the CPU all runs but the capture, with simulated kernels."""

import copy
import functools
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn

import opkiln as ok
from opkiln.integrations import generation

tf = pytest.importorskip("transformers")

from opkiln.integrations.generation import decoders, graph, patterns, prompt  # noqa: E402
from opkiln.ops import decoding  # noqa: E402

pytestmark, FULL = pytest.mark.caching, pytest.mark.full
TAKEN = {"generate": None, "generate (fused)": None}
WINDOW = {"sliding_window": 6}
SMALL = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
    "initializer_range": 0.2,
}


@pytest.fixture(autouse=True)
def on_the_cpu_too(monkeypatch):
    monkeypatch.setattr(generation, "DEVICES", {"cuda", "cpu"})
    monkeypatch.setattr(decoders, "LEAST_TOKENS", 32)


def built(device, family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(family, **SMALL | changes)
    model = tf.AutoModelForCausalLM.from_config(config)
    for vector in (each.data for each in model.parameters() if each.dim() == 1):
        vector += torch.randn_like(vector) / 4
    return model.to(device, dtype).eval()


class Served:
    """A model whose `generate` is ours, with the notes of the last call."""

    def __init__(self, model):
        self.model, self.generation, self.notes = model, generation.Generation(), {}

    def __call__(self, *args, **kwargs):
        self.notes = {}
        return self.generation(self.model, self.notes.__setitem__, *args, **kwargs)

    def agrees(self, batch=2, length=7, padding=3, **kwargs):
        """Check all that a call returns against the plain model's, and return ours."""
        kwargs = inputs(self.model, batch, length, padding) | {"max_new_tokens": 3} | kwargs
        kwargs |= dict.fromkeys(("return_dict_in_generate", "output_logits", "output_scores"), True)
        results = []
        for generate in (self, self.model.generate):
            torch.manual_seed(1)
            results.append((generate(**kwargs), torch.rand(1, device=self.model.device)))
        (ours, drawn), (theirs, expected) = results
        assert ours.sequences.equal(theirs.sequences) and drawn == expected
        assert list(ours) == list(theirs) and not ours.logits[-1].is_inference()
        close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)
        close((ours.logits, ours.scores), (theirs.logits, theirs.scores))
        if cache_of(theirs) is not None:
            assert type(cache_of(ours)) is type(cache_of(theirs))
            assert cache_of(ours).get_seq_length() == cache_of(theirs).get_seq_length()
            for mine, other in zip(cache_of(ours).layers, cache_of(theirs).layers, strict=True):
                kept = slice(-2, None) if padding else slice(None)  # Padding holds any values.
                close(mine.keys[:, :, kept], other.keys[:, :, kept])
                close(mine.values[:, :, kept], other.values[:, :, kept])
        return ours


def cache_of(output):
    return output.get("cache", output.get("past_key_values"))


def inputs(model, batch=2, length=7, padding=3):
    ids = torch.randint(2, 67, (batch, length), generator=torch.Generator().manual_seed(length))
    ids[-1, :padding] = 0
    return {"input_ids": ids.to(model.device), "attention_mask": (ids > 0).long().to(model.device)}


@pytest.fixture
def llama(device):
    return Served(built(device))


@pytest.fixture
def graphs(monkeypatch):
    """The names of the calls in each graph that is built."""
    made, recorded = [], graph.Graph._recorded

    def spy(*arguments):
        nodes = recorded(*arguments)
        made.append([node.name for node in nodes])
        return nodes

    monkeypatch.setattr(graph.Graph, "_recorded", spy)
    return made


@pytest.mark.parametrize(
    "family, changes",
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", {**WINDOW, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
        ("qwen3", {}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        *(
            pytest.param(family, changes, marks=FULL)
            for family, changes in [
                ("mistral", WINDOW),
                ("gemma3_text", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
                *((name, {}) for name in ("qwen2", "gemma", "phi", "gpt_neox", "starcoder2")),
            ]
        ),
    ],
)
def test_a_family_gets_five_launches_a_layer(device, family, changes, graphs):
    served = Served(built(device, family, num_hidden_layers=2, **changes))
    served.agrees()
    served.agrees(batch=1, padding=0)
    assert served.notes == TAKEN
    step, _, of_prompt = graphs
    assert (step.count("project"), step.count("attend")) == (2 * 4 + 1, 2)
    assert not {"neg", "rsqrt", "layer_norm", "silu", "gelu", "index_copy_"} & set(step)
    assert "copy_" in of_prompt


@FULL
@pytest.mark.parametrize(
    "family, changes",
    [
        ("olmo", {"clip_qkv": 0.5}),
        ("granite", {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
        ("mixtral", {"num_local_experts": 4, "experts_implementation": "batched_mm"}),
        ("llama", {"head_dim": 12}),
        ("gptj", {"rotary_dim": 4}),
        *((name, {}) for name in ("olmo2", "cohere", "opt", "glm")),
    ],
)
def test_what_is_not_fused_runs_as_recorded(device, family, changes):
    served = Served(built(device, family, **changes))
    served.agrees()
    served.agrees(batch=1, padding=0)
    assert served.notes["generate"] is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=FULL)])
def test_narrow_logits_are_as_accurate_as_the_plain_ones(device, dtype):
    model = built(device, dtype=dtype)
    served, exact, given = Served(model), copy.deepcopy(model).double(), inputs(model)

    def force(ids, scores):
        return scores.index_fill(1, ids.new_tensor(ids.shape[1]), 1e4)

    given |= {"logits_processor": [force], "return_dict_in_generate": True, "output_logits": True}
    ours, plain, wanted = (
        torch.stack(generate(**given, max_new_tokens=6).logits)
        for generate in (served, model.generate, exact.generate)
    )
    assert served.notes == TAKEN and (ours - wanted).norm() < 1.5 * (plain - wanted).norm()


def test_an_accelerated_model_records_once_and_reports_it(device, graphs):
    model = built(device)
    given = inputs(model) | {"max_new_tokens": 3}
    expected = model.generate(**given)
    ok.accelerate(model)
    assert all(model.generate(**given).equal(expected) for _ in range(3))
    report = {each.op: each.reason for each in ok.acceleration_report(model) if not each.module}
    assert TAKEN.items() <= report.items() and len(graphs) == 1


def test_sampling_and_processors_draw_the_same_tokens(llama):
    options = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.3}
    for changes in ({}, {}, {"temperature": 2.0, "min_p": 0.1}):
        llama.agrees(do_sample=True, num_return_sequences=2, **options | changes)
    llama.agrees(batch=1, padding=0, do_sample=True, **options)
    assert llama.notes == TAKEN


def test_stopping_and_streaming_see_the_same_calls(llama):
    free = llama.agrees(max_new_tokens=6).sequences
    seen = []
    for generate in (llama, llama.model.generate):
        calls = mock.Mock()
        calls.stop.side_effect = lambda ids, _: ids[:, -1] == free[1, -2]
        ids = generate(
            **inputs(llama.model),
            max_new_tokens=20,
            eos_token_id=int(free[0, -5]),
            stopping_criteria=tf.StoppingCriteriaList([lambda *a, calls=calls: calls.stop(*a)]),
            streamer=calls.streamer,
        )
        seen.append([(name, [x.tolist() for x in args[:1]]) for name, args, _ in calls.mock_calls])
        assert ids.shape[1] == 12 and ids[0, -1] == 0
    assert seen[0] == seen[1] and llama.notes == TAKEN


def test_no_step_is_taken_past_the_last_learned_position(device):
    served = Served(built(device, "gpt2", n_positions=9))
    criteria = tf.StoppingCriteriaList([lambda ids, _: ids.new_full((2,), ids.shape[1]) == 10])
    served.agrees(max_new_tokens=20, stopping_criteria=criteria)
    assert served.notes == TAKEN


def test_later_calls_reuse_the_graphs_and_leave_earlier_results_alone(llama, graphs):
    first = llama.agrees(batch=1, padding=0)
    kept = copy.deepcopy(first)
    for cached in llama.generation._keeper._decoders._idle[0][1].cache:
        torch.inference_mode()(cached.fill_)(torch.nan)
    llama.agrees(batch=1, length=12, padding=0, max_new_tokens=2)
    llama.agrees(batch=1, length=4, padding=1)
    assert len(graphs) == 2
    llama.agrees(batch=17)
    assert "over 16 rows" in llama.notes["generate (fused)"] and len(graphs) == 3
    assert cache_of(first).layers[0].keys.equal(cache_of(kept).layers[0].keys)
    assert first.logits[-1].equal(kept.logits[-1])


def test_the_cache_grows_with_a_long_answer(llama, graphs, monkeypatch):
    monkeypatch.setattr(decoders, "FIRST_NEW_TOKENS", 1)
    llama.agrees(max_new_tokens=13)
    assert llama.notes == TAKEN and len(graphs) == 2


def test_a_conversation_goes_on_from_its_cache(llama):
    first = llama.agrees(padding=0)
    name = "cache" if "cache" in first else "past_key_values"
    ids = torch.cat([first.sequences, first.sequences[:, :2]], 1)
    ours, theirs = cache_of(first), copy.deepcopy(cache_of(first))
    given = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 3}
    assert llama(ids, **given, **{name: ours}).equal(
        llama.model.generate(ids, **given, **{name: theirs})
    )
    assert llama.notes == TAKEN
    torch.testing.assert_close(ours.layers[0].keys, theirs.layers[0].keys, rtol=1e-4, atol=1e-4)


def first_layer(model):
    return model.model.layers[0]


def replace_a_weight(model):
    linear = first_layer(model).mlp.up_proj
    linear.weight.data = linear.weight.data.flip(0)


@pytest.mark.parametrize(
    "change",
    [
        replace_a_weight,
        lambda model: model.lm_head.weight.data.neg_(),
        lambda model: setattr(first_layer(model).self_attn, "scaling", 2.0),
        lambda model: setattr(first_layer(model).mlp, "act_fn", nn.Tanh().eval()),
        lambda model: model.double(),
    ],
)
def test_a_change_to_the_model_is_obeyed(llama, change):
    before = llama.agrees()
    change(llama.model)
    assert not llama.agrees().logits[-1].allclose(before.logits[-1], 0, 0)
    assert llama.notes["generate"] is None


def test_a_function_that_is_patched_later_is_obeyed(llama, monkeypatch):
    llama.agrees()
    monkeypatch.setattr(f"{type(llama.model).__module__}.rotate_half", lambda x: x.flip(-1))
    llama.agrees()
    assert llama.notes == TAKEN


def test_adapters_are_recorded_and_can_be_turned_off(device):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(built(device), config).eval()
    served = Served(adapted.get_base_model())
    with_adapter = served.agrees()
    with adapted.disable_adapter():
        assert not served.agrees().logits[-1].allclose(with_adapter.logits[-1])
    assert served.notes["generate"] is None


class Counting(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def forward(self, x):
        self.count += 1
        return x


class Reading(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def with_activation(module):
    return lambda model, _: setattr(first_layer(model).mlp, "act_fn", module.eval())


def patch_the_class(model, monkeypatch):
    kind = type(first_layer(model).mlp)
    monkeypatch.setattr(kind, "forward", functools.wraps(kind.forward)(lambda _, x: x))


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda model, _: model.train(), "training mode"),
        (lambda model, _: model.lm_head.register_forward_hook(lambda *a: -a[2]), "has a hook"),
        (lambda model, _: setattr(first_layer(model).mlp, "forward", torch.neg), "been patched"),
        (lambda model, _: setattr(model.config, "max_position_embeddings", 7), "too few"),
        (patch_the_class, "been patched"),
        (with_activation(Reading()), "waits for the device"),
        (with_activation(Counting(0)), "changes the model"),
        (with_activation(Counting(torch.zeros(()))), "writes to its own tensors"),
    ],
)
def test_a_model_that_is_not_covered_stays_with_transformers(llama, change, reason, monkeypatch):
    llama.agrees()
    change(llama.model, monkeypatch)
    llama.agrees()
    assert list(llama.notes) == ["generate"] and reason in llama.notes["generate"]


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"num_beams": 2}, "beam search"),
        ({"prompt_lookup_num_tokens": 2, "batch": 1, "padding": 0}, "assisted"),
        ({"use_cache": False}, "default cache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"max_new_tokens": 1}, "only new token"),
    ],
)
def test_a_call_that_is_not_covered_stays_with_transformers(llama, options, reason):
    llama.agrees(**options)
    assert reason in llama.notes["generate"]


def test_autocast_dynamic_rope_and_encoders_stay_with_transformers(llama, device):
    with torch.autocast(device.type):
        llama.agrees()
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    dynamic = Served(built(device, rope_parameters=rope))
    dynamic.agrees()
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "decoder_start_token_id": 0}
    t5 = Served(
        tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=67, **sizes)).to(device).eval()
    )
    given = inputs(t5.model) | {"max_new_tokens": 3}
    assert t5(**given).equal(t5.model.generate(**given))
    for served, reason in ((llama, "autocast"), (dynamic, "waits"), (t5, "encoder-decoder")):
        assert reason in served.notes["generate"]


def test_the_cpu_stays_with_transformers(monkeypatch):
    monkeypatch.undo()
    served = Served(built("cpu"))
    served.agrees()
    assert served.notes == {"generate": "the model is on the cpu"}


def test_a_misread_formula_is_not_trusted(llama, monkeypatch):
    monkeypatch.setattr(patterns, "ACTIVATIONS", {"relu": ("silu", "x")})
    llama.agrees()
    assert llama.notes["generate"] is None and "did not agree" in llama.notes["generate (fused)"]


def test_an_error_of_ours_is_raised(llama, monkeypatch):
    monkeypatch.setattr(decoding, "attend", mock.Mock(side_effect=RuntimeError("ours")))
    with pytest.raises(RuntimeError, match="ours"):
        llama.agrees()


def test_calls_that_overlap_have_a_cache_each(llama):
    given = [inputs(llama.model, length=n) | {"max_new_tokens": 4} for n in (5, 8)]
    meeting, results = threading.Barrier(2, timeout=60), {}

    def meet(_, scores):
        meeting.wait()
        return scores

    def generate(at):
        results[at] = llama(**given[at], logits_processor=[meet])

    threads = [threading.Thread(target=generate, args=(at,)) for at in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert all(results[at].equal(llama.model.generate(**given[at])) for at in range(2))
    assert llama.notes == TAKEN


def test_nothing_stays_on_the_model_or_keeps_it_alive(llama):
    model = llama.model
    model.generate(**inputs(model), max_new_tokens=2)
    before = set(vars(model)), dict(vars(model.config))
    llama.agrees(batch=1, padding=0)
    assert before == (set(vars(model)), vars(model.config))
    reference, llama.model, model = weakref.ref(model), None, None
    gc.collect()
    assert reference() is None


def test_only_short_prompts_of_small_models_get_a_graph():
    small, large = 10**7, 10**9
    widths = [prompt.width_for(small, torch.empty(2, n), torch.bfloat16) for n in (1, 33, 256, 257)]
    assert widths == [32, 64, 256, None] and not prompt.width_for(
        large, torch.empty(1, 99), torch.bfloat16
    )


@torch.library.custom_op("opkiln_tests::reads_on_the_host", mutates_args=())
def reads_on_the_host(x: torch.Tensor) -> torch.Tensor:
    return x + 0 * x.sum().item()


class Hiding(nn.Module):
    def forward(self, x):
        return reads_on_the_host(x)


@pytest.mark.gpu
def test_a_capture_that_fails_gives_a_reason_and_leaves_the_device_usable():
    served = Served(built("cuda"))
    with_activation(Hiding())(served.model, None)
    served.agrees(do_sample=True)
    assert "cannot be a CUDA graph" in served.notes["generate"]
    Served(built("cuda")).agrees(do_sample=True)
    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):  # This also empties the allocator.
        torch.rand(1, device="cuda")
    assert torch.cuda.memory_reserved() < reserved - 2**29


@pytest.mark.gpu
def test_graphs_outlive_the_workspaces_that_torch_compile_frees():
    served = Served(built("cuda", dtype=torch.float16, hidden_size=2048, attention_bias=True))
    given = inputs(served.model, 1, 100, 0) | {"max_new_tokens": 4}
    before = served(**given)
    workspace = torch.cuda.memory_allocated()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() < workspace
    torch.cuda.empty_cache()
    others = [torch.zeros(2**22, device="cuda") for _ in range(8)]
    assert served(**given).equal(before) and served.notes["generate"] is None
    assert not any(each.any() for each in others)


@FULL
def test_a_pretrained_model_writes_the_same_text(device):
    name = "distilbert/distilgpt2"
    try:
        model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        tokenizer = tf.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot load {name}: {error}")
    given = tokenizer("A kiln is", return_tensors="pt").to(device)
    given = {**given, "max_new_tokens": 3, "stop_strings": ["\n"], "tokenizer": tokenizer}
    served = Served(copy.deepcopy(model))  # Tensors that are mapped from a file may be misaligned.
    assert served(**given).equal(model.generate(**given)) and served.notes == TAKEN
