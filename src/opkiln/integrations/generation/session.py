"""One call of `generate`: the prompt, the new tokens, and what is returned."""

from typing import Any

import torch
from torch import Tensor
from transformers.generation import GenerateDecoderOnlyOutput

from opkiln.integrations.generation import coverage, loop, prompt
from opkiln.integrations.generation.cache import cache_keyword, tensors_of
from opkiln.integrations.generation.decoder import Decoder
from opkiln.integrations.generation.decoders import KEPT_SHARE, Keeper, capacity_for, memory_of
from opkiln.integrations.generation.recording import Uncovered


class Session:
    """Making one raises `Uncovered`, or does nothing that the caller could notice."""

    def __init__(
        self, model: Any, keeper: Keeper, ids: Tensor, config: Any, keywords: dict[str, Any]
    ) -> None:
        reason = coverage.why_not_now(model.device)
        if reason := reason or coverage.why_not_the_call(model, ids, config, keywords):
            raise Uncovered(reason)
        self._model, self._decoders = model, keeper.decoders_of(model)
        self._ids, self._config, self._keywords = ids, config, keywords
        try:
            self.decoder = self._decoder_after(ids.shape[1])
        except torch.OutOfMemoryError:
            raise Uncovered("there is too little memory for a static cache") from None
        # While a cache grows, the old one and the new one both exist.
        largest = self.decoder.nbytes * config.max_length // self.decoder.capacity
        if largest > KEPT_SHARE * memory_of(ids.device) and 2 * largest > _free_bytes(ids.device):
            raise Uncovered("there is too little memory for a static cache of max_length")

    def _decoder_after(self, length: int) -> Decoder:
        capacity = capacity_for(len(self._ids), length, self._config.max_length)
        return self._decoders.lend(self._model, self._keywords, len(self._ids), capacity)

    def run(self, processors: Any, criteria: Any, streamer: Any) -> Any:
        model, config, name = self._model, self._config, cache_keyword(self._keywords)
        cache = self._keywords[name]
        logits = self._prefill(cache)
        is_returned = config.return_dict_in_generate or getattr(cache, "_is_user_defined", False)
        if not is_returned:
            cache.layers.clear()

        processors = self.decoder.warpers.in_one(processors)
        # A step past the last learned position would be an error, so it waits until it is needed.
        most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        safe_length = min(config.max_length - 1, most or config.max_length)
        ids, scores, all_logits = loop.decode(
            self._step, logits, self._ids, processors, criteria, config, streamer, safe_length
        )

        # The caller gets transformers' own kind of cache, which no later call overwrites.
        if is_returned:
            known = cache.get_seq_length()
            new = [each[:, :, known : ids.shape[1] - 1] for each in self.decoder.cache]
            for at in range(len(cache.layers)):
                cache.update(new[2 * at], new[2 * at + 1], at)
        self._decoders.give_back(self.decoder)
        if not config.return_dict_in_generate:
            return ids
        return GenerateDecoderOnlyOutput(ids, scores, all_logits, **{name: cache})

    def _prefill(self, cache: Any) -> Tensor:
        """Fill the decoder's cache with the prompt, and return the first new token's logits."""
        ids, decoder, keywords = self._ids, self.decoder, self._keywords
        mask, positions = keywords.get("attention_mask"), keywords.get("position_ids")
        graph, width = None, prompt.width_for(decoder.weights_of_layer, ids, self._model.dtype)
        is_usual = (
            positions is not None and "logits_to_keep" in keywords and not cache.get_seq_length()
        )
        if width and width <= decoder.capacity and is_usual and (mask is None or mask.all()):
            graph = decoder.prompt_of(self._model, width)

        following = ids.new_zeros(1, 1) if positions is None else positions[:, -1:] + 1
        decoder.start(ids.shape[1], mask, following)
        if graph:
            return graph.run(ids, keywords["position_ids"])
        logits = self._model._prefill(ids, self._config, keywords).logits[:, -1]
        decoder.store(tensors_of(cache), ids.shape[1])
        return logits

    def _step(self, tokens: Tensor, length: int) -> Tensor:
        if length > self.decoder.capacity:
            full, self.decoder = self.decoder, self._decoder_after(length)
            self.decoder.take_over(full)
        return self.decoder.step(tokens)


def _free_bytes(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
