"""One step of a model, for a fixed batch and a cache of fixed capacity."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

from opkiln.core import torch_private
from opkiln.integrations.generation.cache import StepLayer, cache_keyword, tensors_of
from opkiln.integrations.generation.capture import new_pool
from opkiln.integrations.generation.graph import Graph
from opkiln.integrations.generation.prompt import Prompt
from opkiln.integrations.generation.recording import Uncovered
from opkiln.integrations.generation.warpers import Warpers


class Decoder:
    """It owns the cache, and the graphs of a step, of short prompts and of sampling."""

    @torch.inference_mode()
    def __init__(self, model: Any, keywords: dict[str, Any], batch: int, capacity: int) -> None:
        """`keywords` are those that `generate` made for the prompt."""
        device, name = model.device, cache_keyword(keywords)
        self.batch, self.capacity = batch, capacity
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=device)
        self._mask = torch.ones(batch, capacity, dtype=torch.bool, device=device)
        # The cache's length comes first, and then the position of each sequence.
        self._counters = torch.zeros(1 + batch, dtype=torch.long, device=device)
        self._length, self._positions = self._counters[:1], self._counters[1:, None]

        noise = torch.Generator(device).manual_seed(0)
        self._cache = Cache(
            [StepLayer(capacity, self._length, noise) for _ in keywords[name].layers]
        )
        fixed = {"attention_mask": self._mask, "position_ids": self._positions, name: self._cache}
        self._keywords = {key: fixed.get(key, value) for key, value in keywords.items()}
        self.weights_of_layer = sum(map(torch.numel, model.parameters())) // len(self._cache.layers)
        self._pool = new_pool(device)
        self.warpers = Warpers(self._pool)
        self._prompts: dict[int, Prompt | None] = {}
        self.graph = Graph(model, self, self._length, self._pool)

    def pose(self, length: int) -> None:
        """Give each sequence a token and a position of its own, and every other one padding."""
        offsets = torch.arange(self.batch, device=self._tokens.device)[:, None] % 4
        self._tokens.copy_(length + offsets)
        self._positions.copy_(length + offsets - 1)
        self._length.fill_(length)
        self._mask[::2, 0] = False

    def forward(self, model: Any) -> Tensor:
        inputs = model.prepare_inputs_for_generation(self._tokens, **self._keywords)
        logits = model(**inputs, return_dict=True).logits[:, -1]
        self._counters.add_(1)
        return logits

    reference = forward

    def written(self) -> list[Tensor]:
        if not self._cache.is_initialized:
            raise Uncovered("some layers do not use the cache")
        return [self._counters, *self.cache]

    @property
    def cache(self) -> list[Tensor]:
        return tensors_of(self._cache)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.cache)

    @torch.inference_mode()
    def prompt_of(self, model: Any, width: int) -> Prompt | None:
        """Return the graph for prompts of up to so many tokens, or None if there can be none."""
        if width not in self._prompts:
            try:
                given = (self._keywords, self._cache, self._length, self._pool)
                self._prompts[width] = Prompt(model, width, *given)
            except Uncovered:
                self._prompts[width] = None
        return self._prompts[width]

    @torch.inference_mode()
    def start(self, length: int, mask: Tensor | None, positions: Tensor) -> None:
        """Get ready to go on after `length` tokens, whose keys and values are yet to be stored."""
        # A hidden value is multiplied by zero, so a NaN must not stay from an earlier call.
        torch_private.zero_each(self.cache)
        self._mask.fill_(True)
        if mask is not None:
            self._mask[:, : mask.shape[1]] = mask
        self._length.fill_(length)
        self._positions.copy_(positions)

    @torch.inference_mode()
    def store(self, past: list[Tensor], length: int) -> None:
        """Store the keys and values of `length` tokens. A sliding window has only the last ones."""
        pairs = zip(self.cache, past, strict=True)
        torch_private.copy_each(
            [ours[:, :, length - x.shape[2] : length] for ours, x in pairs], past
        )

    def take_over(self, full: "Decoder") -> None:
        self.start(full.capacity, full._mask, full._positions)
        self.store(full.cache, full.capacity)

    @torch.inference_mode()
    def step(self, tokens: Tensor) -> Tensor:
        """Queue a step. The next one overwrites the logits that this returns."""
        self._tokens.copy_(tokens)
        return self.graph.replay()
