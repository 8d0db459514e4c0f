"""A key-value cache at fixed addresses, behind transformers' interface for a layer of a cache."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer


def cache_keyword(keywords: dict[str, Any]) -> str:
    """Return this version of transformers' name for the cache."""
    return "cache" if "cache" in keywords else "past_key_values"


def tensors_of(cache: Any) -> list[Tensor]:
    return [each for layer in cache.layers for each in (layer.keys, layer.values)]


class StepLayer(CacheLayerMixin):  # type: ignore[misc]
    """All layers share `length`, which lives on the device. The model's mask hides the rest.

    A layer with a sliding window also keeps every token, and leaves the window to that mask.
    """

    is_compileable = True
    is_sliding = False
    keys: Tensor
    values: Tensor

    def __init__(self, capacity: int, length: Tensor, noise: torch.Generator) -> None:
        super().__init__()
        self._capacity, self._length, self._noise = capacity, length, noise

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Start with noise, on which the fusions are confirmed."""
        self.keys, self.values = (
            new.new_empty(*new.shape[:2], self._capacity, new.shape[3]).normal_(
                generator=self._noise
            )
            for new in (key_states, value_states)
        )
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        keys = self.keys.index_copy_(2, self._length, key_states)
        return keys, self.values.index_copy_(2, self._length, value_states)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._capacity, 0

    def get_seq_length(self) -> Tensor:
        return self._length[0]

    def get_max_length(self) -> int:
        return self._capacity


class PromptLayer(DynamicLayer):  # type: ignore[misc]
    """To the model this is always an empty cache. What it is given goes to the start of another."""

    def __init__(self, target: StepLayer) -> None:
        super().__init__()
        self.keys, self.values = target.keys, target.values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        self.keys[:, :, : key_states.shape[2]] = key_states
        self.values[:, :, : value_states.shape[2]] = value_states
        return key_states, value_states

    def get_seq_length(self) -> int:
        return 0
