"""The whole-model tasks: models of `transformers` with random weights, run as people run them."""

import contextlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opkiln.core.errors import MissingPackageError, unknown_name


def _llama(width: int, inner: int, layers: int, heads: int, groups: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "tie_word_embeddings": True,
    }


# Each model has its class in `transformers`, and the settings that differ from its defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt2": ("GPT2LMHeadModel", {}),
    "bert-base": ("BertForMaskedLM", {}),
    "vit-base": ("ViTForImageClassification", {"num_labels": 1000}),
    "llama-1b": ("LlamaForCausalLM", {**_llama(2048, 8192, 16, 32, 8), "vocab_size": 128256}),
    "llama-small": ("LlamaForCausalLM", _llama(576, 1536, 8, 9, 3)),
    "resnet-18": (
        "ResNetForImageClassification",
        {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"},
    ),
}


class Task(NamedTuple):
    model: str
    dtype: torch.dtype  # of the weights
    step: str  # "training" is a forward and a backward pass; the others are "inference", "generate"
    shape: tuple[int, ...]
    autocast: torch.dtype | None = None
    fused_loss: bool = False
    new_tokens: int = 0  # for "generate"


_F32, _BF16 = torch.float32, torch.bfloat16
TASKS = {
    "cuda": (
        Task("llama-1b", _BF16, "training", (4, 2048), fused_loss=True),
        Task("gpt2", _F32, "training", (8, 1024), _BF16),
        Task("bert-base", _F32, "training", (32, 512), _BF16),
        Task("vit-base", _F32, "training", (128, 3, 224, 224), _BF16),
        Task("gpt2", _F32, "training", (8, 1024)),
        Task("llama-1b", _BF16, "generate", (1, 128), new_tokens=64),
        Task("llama-small", _BF16, "training", (1, 256)),
        Task("resnet-18", _F32, "inference", (1, 3, 224, 224)),
    ),
    "cpu": (
        Task("resnet-18", _F32, "inference", (1, 3, 224, 224)),
        Task("resnet-18", _F32, "inference", (8, 3, 224, 224)),
        Task("llama-small", _F32, "inference", (1, 512)),
        Task("llama-small", _BF16, "inference", (1, 512)),
        Task("llama-small", _F32, "training", (1, 256)),
        Task("gpt2", _F32, "training", (1, 256)),
        Task("llama-small", _F32, "generate", (1, 32), new_tokens=16),
        Task("gpt2", _F32, "generate", (1, 32), new_tokens=16),
    ),
}


def tasks(names: list[str], device: torch.device) -> list[Task]:
    known = [task.model for task in TASKS[device.type]]
    if wrong := [name for name in names if name.lower() not in known]:
        raise unknown_name("model", wrong[0], known)
    if not importlib.util.find_spec("transformers"):
        raise MissingPackageError("bench --models", "transformers", "models")
    return [task for task in TASKS[device.type] if not names or task.model in map(str.lower, names)]


def built(task: Task, device: torch.device) -> nn.Module:
    import transformers

    name, settings = MODELS[task.model]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    with device:
        return kind(kind.config_class(**settings)).to(task.dtype).train(task.step == "training")


def _batch(task: Task, config: Any, device: torch.device) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the input, and the keywords that training adds to it."""
    rows = task.shape[0]
    if len(task.shape) == 4:
        labels = torch.randint(config.num_labels, (rows,), device=device)
        return torch.randn(task.shape, dtype=task.dtype, device=device), {"labels": labels}
    tokens = torch.randint(config.vocab_size, task.shape, device=device)
    if not MODELS[task.model][0].endswith("MaskedLM"):
        return tokens, {"labels": tokens}
    # The rows are padded, with lengths from a quarter to all.
    lengths = torch.linspace(task.shape[1] / 4, task.shape[1], rows, device=device)
    is_real = torch.arange(task.shape[1], device=device) < lengths[:, None]
    return tokens, {"attention_mask": is_real.long(), "labels": tokens.where(is_real, -100)}


def stepper(task: Task, eager: Any, device: torch.device) -> Callable[..., Tensor]:
    """Return a function that takes a model with the weights of `eager` through one step.

    It gives the loss of training, the logits of inference, or the tokens of `generate`, whose
    further keywords it takes.
    """
    x, for_training = _batch(task, eager.config, device)
    parameters = list(eager.parameters())

    def casting() -> contextlib.AbstractContextManager[Any]:
        return torch.autocast(device.type, task.autocast, enabled=task.autocast is not None)

    def training(model: Any) -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        with casting():
            loss = model(x, **for_training).loss
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def inference(model: Any) -> Tensor:
        with casting():
            return model(x).logits

    def generate(model: Any, **keywords: Any) -> Tensor:
        lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), task.new_tokens)
        mask = torch.ones_like(x)
        return model.generate(x, attention_mask=mask, pad_token_id=0, **lengths, **keywords)

    steps: list[Callable[..., Tensor]] = [training, inference, generate]
    return next(each for each in steps if each.__name__ == task.step)
