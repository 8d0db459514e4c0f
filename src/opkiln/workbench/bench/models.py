"""Time whole models, eager against accelerated. They are built with random weights."""

import copy
import importlib.util
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import MissingPackageError, unknown_name
from opkiln.integrations.accelerate import accelerate, acceleration_report
from opkiln.workbench.measure import timing


def _llama(width: int, inner: int, layers: int, heads: int, groups: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
    }


# Each model has its class in `transformers`, and the settings that differ from its defaults.
# Dropout is off, since with it the rivals' losses could not be compared.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("GPT2LMHeadModel", {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}),
    "bert-base": (
        "BertForMaskedLM",
        {"attention_probs_dropout_prob": 0.0, "hidden_dropout_prob": 0.0},
    ),
    "llama-1b": ("LlamaForCausalLM", _llama(2048, 8192, 16, 32, 8)),
    "llama-small": ("LlamaForCausalLM", _llama(576, 1536, 8, 9, 3)),
    "resnet-18": (
        "ResNetForImageClassification",
        {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    ),
}


class ModelWorkload(NamedTuple):
    model: str
    dtype: torch.dtype
    step: str  # "training", "inference", or "decoding" of one token after those of `shape`
    shape: tuple[int, ...]


_F32, _BF16 = torch.float32, torch.bfloat16
WORKLOADS = {
    "cuda": (
        ModelWorkload("gpt2", _F32, "training", (8, 1024)),
        ModelWorkload("gpt2", _F32, "training", (1, 512)),
        ModelWorkload("gpt2", _F32, "decoding", (1, 128)),
        ModelWorkload("bert-base", _F32, "training", (16, 512)),
        ModelWorkload("llama-1b", _BF16, "training", (4, 2048)),
        ModelWorkload("llama-1b", _BF16, "decoding", (1, 128)),
        ModelWorkload("resnet-18", _F32, "inference", (1, 3, 224, 224)),
        ModelWorkload("resnet-18", _F32, "inference", (128, 3, 224, 224)),
    ),
    "cpu": (
        ModelWorkload("resnet-18", _F32, "inference", (1, 3, 224, 224)),
        ModelWorkload("resnet-18", _F32, "inference", (8, 3, 224, 224)),
        ModelWorkload("llama-small", _F32, "inference", (1, 512)),
        ModelWorkload("llama-small", _BF16, "inference", (1, 512)),
        ModelWorkload("llama-small", _F32, "training", (1, 256)),
        ModelWorkload("llama-small", _F32, "decoding", (1, 128)),
        ModelWorkload("gpt2", _F32, "decoding", (1, 128)),
    ),
}


@dataclass
class ModelEntry:
    """The result of one way to run a model."""

    name: str
    status: str = "ok"  # or "wrong"
    difference: float | None = None  # This is the relative distance from eager's loss or logits.
    median_ms: float | None = None
    speedup: float | None = None  # This is eager's time over this entry's.
    peak_bytes: int | None = None  # This is measured only on a GPU.


@dataclass
class ModelResult:
    model: str
    dtype: str
    step: str
    shape: tuple[int, ...]
    entries: list[ModelEntry]
    taken: list[str] = field(default_factory=list)  # the operators that `accelerate` took over

    @property
    def eager(self) -> ModelEntry:
        return self.entries[0]

    @property
    def accelerated(self) -> ModelEntry:
        return self.entries[1]


def workloads(names: list[str], device: torch.device) -> list[ModelWorkload]:
    known = [workload.model for workload in WORKLOADS[device.type]]
    if wrong := [name for name in names if name.lower() not in known]:
        raise unknown_name("model", wrong[0], known)
    if not importlib.util.find_spec("transformers"):
        raise MissingPackageError("bench --models", "transformers", "models")
    return [
        workload
        for workload in WORKLOADS[device.type]
        if not names or workload.model in map(str.lower, names)
    ]


def bench(workload: ModelWorkload, device: torch.device, compiled: bool) -> ModelResult:
    torch.manual_seed(0)
    eager = _built(workload, device)
    shared = {id(parameter): parameter for parameter in eager.parameters()}
    accelerated = accelerate(copy.deepcopy(eager, dict(shared)))
    strict, loose = (1e-5, 1e-3) if workload.dtype == _F32 else (2e-2, 5e-2)
    contenders = [(ModelEntry("eager"), eager, strict), (ModelEntry("opkiln"), accelerated, strict)]
    if compiled:
        twin = copy.deepcopy(eager, shared)
        twin.compile()
        # A compiler may pick other convolutions, which a GPU rounds to TF32.
        contenders.append((ModelEntry("torch.compile"), twin, loose))
    step = _step(workload, eager, device)
    expected = step(eager).double()
    for entry, model, allowed in contenders:
        entry.difference = float((step(model).double() - expected).norm() / expected.norm())
        entry.status = "ok" if entry.difference <= allowed else "wrong"
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            step(model)
            entry.peak_bytes = torch.cuda.max_memory_allocated()
    entries = [entry for entry, _, _ in contenders]
    passed = [entry for entry in entries if entry.status == "ok"]
    jobs = [partial(step, model) for entry, model, _ in contenders if entry.status == "ok"]
    for entry, measured in zip(passed, timing.end_to_end(jobs, device), strict=True):
        entry.median_ms = measured.median / 1000
        entry.speedup = (passed[0].median_ms or 0) / entry.median_ms
    taken = sorted({each.op for each in acceleration_report(accelerated) if each.taken})
    return ModelResult(
        workload.model, dtype_name(workload.dtype), workload.step, workload.shape, entries, taken
    )


def _built(workload: ModelWorkload, device: torch.device) -> nn.Module:
    import transformers

    name, settings = MODELS[workload.model]
    kind = getattr(transformers, name)
    with device:
        return (
            kind(kind.config_class(**settings))
            .to(workload.dtype)
            .train(workload.step == "training")
        )


def _step(workload: ModelWorkload, eager: Any, device: torch.device) -> Callable[[Any], Tensor]:
    """Return a function that takes a model through one step, and gives the loss or the logits."""
    if len(workload.shape) == 4:
        x = torch.randn(workload.shape, dtype=workload.dtype, device=device)
    else:
        x = torch.randint(eager.config.vocab_size, workload.shape, device=device)
    if workload.step == "inference":
        return torch.no_grad()(lambda model: model(x).logits)
    if workload.step == "decoding":
        # The cache's name depends on the version of `transformers`.
        name = (
            "cache" if "cache" in inspect.signature(eager.forward).parameters else "past_key_values"
        )
        with torch.no_grad():
            cache = getattr(eager(x), name)

        @torch.no_grad()
        def decode(model: Any) -> Tensor:
            logits = model(x[:, :1], **{name: cache}).logits
            cache.crop(-1)
            return logits

        return decode
    # The rivals share their weights, so the learning rate is 0 and no step changes them.
    optimizer = torch.optim.AdamW(eager.parameters(), lr=0.0, fused=True)

    def train(model: Any) -> Tensor:
        loss = model(x, labels=x).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return train
