"""The pass over a short prompt as a graph, since there too the host is slower than the device.

A graph has one width. A shorter prompt is padded on the right, where causal attention hides the
padding from it, and where the new tokens later overwrite it.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from opkiln.backends.indexing import power_of_two_from
from opkiln.integrations.generation.cache import PromptLayer, cache_keyword, tensors_of
from opkiln.integrations.generation.graph import Graph

LEAST_WIDTH, MOST_TOKENS = 32, 512
# An A100 does about this many 16-bit multiply-adds while a host launches one layer's kernels.
# Past that the device is the limit, and padding would only add to its work.
MOST_WORK_OF_LAYER = 4e10


def width_for(weights_of_layer: int, ids: Tensor, dtype: torch.dtype) -> int | None:
    """Return the width of the graph for these prompts, or None if a graph would gain nothing."""
    width = max(power_of_two_from(ids.shape[1]), LEAST_WIDTH)
    if (tokens := len(ids) * width) > MOST_TOKENS:
        return None
    work = tokens * weights_of_layer * (1 if dtype.itemsize == 2 else 8)
    return width if work <= MOST_WORK_OF_LAYER else None


class Prompt:
    def __init__(
        self,
        model: Any,
        width: int,
        keywords: dict[str, Any],
        cache: Cache,
        length: Tensor,
        pool: Any,
    ) -> None:
        """The other arguments are a decoder's. The graph fills the start of its cache."""
        self._tokens, self._positions = length.new_zeros(2, len(cache.layers[0].keys), width)
        self._last = length.new_zeros(1)
        self._cache = Cache(list(map(PromptLayer, cache.layers)))
        self._keywords = keywords | {
            cache_keyword(keywords): self._cache,
            "attention_mask": None,
            "position_ids": self._positions,
            "logits_to_keep": self._last,
        }
        self._graph = Graph(model, self, length, pool)

    def pose(self, length: int) -> None:
        positions = torch.arange(length, device=self._last.device)[None]
        self._set(positions + length, positions)

    def forward(self, model: Any) -> Tensor:
        # Given tokens and no mask, some models search them for padding on the host.
        embedded = model.get_input_embeddings()(self._tokens)
        return model(inputs_embeds=embedded, **self._keywords, return_dict=True).logits[:, -1]

    def reference(self, model: Any) -> Tensor:
        self.forward(model)  # A model that cannot take this call fails here, and gives a reason.
        ids = self._tokens.clone()
        ids[:, int(self._last) + 1 :] = 1  # Other padding must make no difference.
        given = {"attention_mask": torch.ones_like(ids), "logits_to_keep": self._last}
        return model(input_ids=ids, **given, use_cache=False, return_dict=True).logits[:, -1]

    def written(self) -> list[Tensor]:
        return tensors_of(self._cache)

    def _set(self, ids: Tensor, positions: Tensor) -> None:
        for fixed, given in ((self._tokens, ids), (self._positions, positions)):
            fixed.zero_()[:, : ids.shape[1]] = given
        self._last.fill_(ids.shape[1] - 1)

    @torch.inference_mode()
    def run(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Queue the pass. The decoder's next step may overwrite the logits that this returns."""
        self._set(ids, positions)
        return self._graph.replay()
