"""Which calls of `generate` a recorded step can serve, and when a recording has gone stale."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from opkiln.core import torch_private
from opkiln.integrations.generation.cache import cache_keyword

_KEYWORDS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_TABLES = ("vocab_size", "max_position_embeddings")
_METHODS = ("_sample", "_prefill", "_update_model_kwargs_for_generation")
_DECORATING = ("torch.", "transformers.", "kernels.")  # Models use these packages' decorators.
_PLAIN = {bool, int, float, str, type(None), torch.dtype}
_OF_EVERY_MODULE = vars(nn.Module()).keys() - set(torch_private.MEMBER_TABLES)
# These differ from call to call, and do not affect a forward pass.
_IGNORED = _OF_EVERY_MODULE | {"generation_config", "generate", torch_private.CALL_IMPL}


def why_not_the_call(model: Any, ids: Tensor, config: Any, keywords: dict[str, Any]) -> str | None:
    """`keywords` are those that `generate` hands to its decoding loop."""
    name = cache_keyword(keywords)
    cache: Any = keywords.get(name)
    mask, positions = keywords.get("attention_mask"), keywords.get("position_ids")
    if model.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    if not config.use_cache or type(cache) is not DynamicCache or cache.offloading:
        return "the call does not use the default cache"
    if {type(each) for each in cache.layers} - {DynamicLayer, DynamicSlidingWindowLayer}:
        return "the model keeps more than keys and values"
    if not cache.layers or config.is_assistant:
        return "the cache was not made for this model alone"
    if others := {key for key, value in keywords.items() if value is not None} - _KEYWORDS - {name}:
        return f"the call has {', '.join(sorted(others))}"
    if not ids.numel():
        return "the prompt is empty"
    if config.max_length - ids.shape[1] < 2:
        return "the prompt's own pass gives the only new token"
    if any(
        x is not None and (x.dim(), x.shape[-1]) != (2, ids.shape[1]) for x in (mask, positions)
    ):
        return "the mask or the positions are not those of the prompt"
    if cache.get_seq_length() >= ids.shape[1]:
        return "the cache holds more than the start of the prompt"
    if ids.device != model.device:
        return "the prompt is on another device than the model"
    # Such a model starts its cache again when it passes this length.
    switch = getattr(model.config, "original_max_position_embeddings", None) or 0
    if (
        _overrides(model, "prepare_inputs_for_generation")
        and ids.shape[1] <= switch < config.max_length
    ):
        return "the call may pass original_max_position_embeddings"
    return None


def why_not_now(device: torch.device) -> str | None:
    if torch.is_autocast_enabled(device.type):
        return "autocast is on"
    modes = torch_private.function_modes()
    if torch_private.dispatch_modes() or any(
        type(m) is not torch_private.DeviceContext for m in modes
    ):
        return "a mode of PyTorch's is watching"
    if torch_private.hooks_before_every_forward or torch_private.hooks_after_every_forward:
        return "there are hooks on all modules"
    return None


def why_not_the_model(model: Any, modules: list[nn.Module]) -> str | None:
    if not model._can_compile_fullgraph:
        return "transformers does not say that the model can take a static cache"
    if model.config._attn_implementation not in ("sdpa", "eager"):
        return f"the attention is {model.config._attn_implementation}"
    sizes = (getattr(model.config.get_text_config(), name, None) for name in _TABLES)
    if any(size and size < 8 for size in sizes):
        return "the model has too few tokens or positions to be checked"
    if getattr(model, "hf_quantizer", None):
        return "the model is quantized"
    if own := [name for name in _METHODS if _overrides(model, name)]:
        return f"the model has its own {own[0]}"
    if "prepare_inputs_for_generation" in vars(model):
        return "prepare_inputs_for_generation has been patched"
    device = model.device
    for module in modules:
        if module.training:
            return "the model is in training mode"
        hooks = torch_private.forward_hooks(module)
        # Transformers leaves hooks of its own, which do nothing unless outputs are asked for.
        if any(_home(hook) != "transformers.utils.output_capturing" for hook in hooks):
            return f"a {type(module).__name__} has a hook"
        if "forward" in vars(module):
            return f"the forward of a {type(module).__name__} has been patched"
        for weight in module._parameters.values():
            if weight is not None and (type(weight) is not nn.Parameter or weight.device != device):
                return "the weights are not plain tensors on one device"
    if patched := [kind for kind in set(map(type, modules)) if _is_patched(kind)]:
        return f"the forward of {patched[0].__name__} has been patched"
    return None


def _overrides(model: Any, name: str) -> bool:
    return getattr(getattr(model, name), "__func__", None) is not getattr(GenerationMixin, name)


def _home(function: Any) -> str:
    """Return the module in which a function was written, whatever `functools.wraps` says."""
    return getattr(function, "__globals__", {}).get("__name__", "")


def _is_patched(kind: type) -> bool:
    """A recording repeats a forward's arithmetic, but not what else a patch may be there to do."""
    owner = next(each for each in kind.__mro__ if "forward" in vars(each))
    function = vars(owner)["forward"]
    while function is not None:
        home = _home(function)
        if home != owner.__module__ and not home.startswith(_DECORATING):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def fingerprint(modules: list[nn.Module]) -> list[Any]:
    """Return all that a recording took for granted: addresses, settings and functions."""
    found: list[Any] = [
        torch.backends.cuda.matmul.fp32_precision,
        id(ALL_ATTENTION_FUNCTIONS["sdpa"]),
    ]
    configs: set[int] = set()
    for module in modules:
        found.append(type(module))
        for name, value in vars(module).items():
            if name not in _IGNORED:
                found += (value,) if type(value) in _PLAIN else _described(value, configs)
    for kind in dict.fromkeys(type(module) for module in modules):
        found.append(kind.forward)
        if kind.__module__.startswith("transformers."):
            found += filter(callable, vars(sys.modules[kind.__module__]).values())
    return found


def _described(value: Any, configs: set[int]) -> Iterator[Any]:
    if type(value) in _PLAIN:
        yield value
    elif isinstance(value, Tensor):
        yield value.data_ptr(), value.dtype, value.shape, value.stride()
    elif isinstance(value, (dict, list, tuple, set)):
        yield len(value)
        for each in value.values() if isinstance(value, dict) else value:
            yield from _described(each, configs)
    elif isinstance(value, PreTrainedConfig) and id(value) not in configs:
        configs.add(id(value))
        yield from _described(vars(value), configs)
    else:
        yield id(value)
