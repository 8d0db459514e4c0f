"""Greedy search and sampling, with the host one step ahead of the device.

Processors, criteria, the streamer and the random generator see the same calls as in transformers'
own loop. The difference is that the next step is queued before the host waits to hear whether any
sequence goes on. So the host works while the device does, and at most one step is wasted.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StoppingCriteriaList

from opkiln.integrations.generation.capture import capturing

# These look only at the length and the last token, so they can run on the host and launch nothing.
_ON_THE_HOST = (EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria)


class _Progress:
    """Brings each new token to the host, and knows there which sequences have finished."""

    def __init__(self, ids: Tensor, criteria: list[Any]) -> None:
        self._of_host = [each for each in criteria if type(each) in _ON_THE_HOST]
        self._of_device = StoppingCriteriaList(c for c in criteria if type(c) not in _ON_THE_HOST)
        self._tokens, self._stops = (
            torch.zeros(len(ids), 1, dtype=dtype, device="cpu", pin_memory=ids.is_cuda)
            for dtype in (torch.long, torch.bool)
        )
        self._arrived = torch.cuda.Event() if ids.is_cuda else None
        self._device = ids.device
        self.finished = [False] * len(ids)

    def send(self, tokens: Tensor, ids: Tensor, scores: Any) -> None:
        self._tokens.copy_(tokens, non_blocking=True)
        if self._of_device:
            self._stops.copy_(self._of_device(ids, scores)[:, None], non_blocking=True)
        if self._arrived:
            self._arrived.record()

    def receive(self, length: int) -> Tensor:
        """Wait for what was sent, update `finished`, and return the tokens."""
        if self._arrived:
            self._arrived.synchronize()
        ids = self._tokens.expand(-1, length)
        stops = [criterion(ids, None).tolist() for criterion in self._of_host]
        self.finished = list(
            map(any, zip(self.finished, self._stops[:, 0].tolist(), *stops, strict=True))
        )
        return self._tokens[:, 0]

    def padded(self, tokens: Tensor, pad: Tensor) -> Tensor:
        if not any(self.finished):
            return tokens
        finished = torch.tensor(self.finished, device="cpu", pin_memory=tokens.is_cuda)
        return torch.where(finished.to(self._device, non_blocking=True)[:, None], pad, tokens)


def decode(
    step: Callable[[Tensor, int], Tensor],
    logits: Tensor,
    ids: Tensor,
    processors: list[Any],
    criteria: list[Any],
    config: Any,
    streamer: Any,
    safe_length: int,
) -> tuple[Tensor, Any, Any]:
    """Return the sequences, and their scores and logits if those are wanted.

    `logits` are the prompt's. `step(tokens, length)` queues the step for the last of so many.
    Up to `safe_length` tokens, a step does no harm even if it turns out not to be needed.
    """
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    progress = _Progress(ids, criteria)
    while True:
        scores = logits = logits.to(torch.float32, copy=True)
        for processor in processors:
            scores = processor(ids, scores)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        if config.do_sample:
            with capturing:
                tokens = torch.multinomial(scores.softmax(-1), 1)
        else:
            tokens = scores.argmax(-1, keepdim=True)
        if pads:
            tokens = progress.padded(tokens, config._pad_token_tensor)
        ids = torch.cat([ids, tokens], -1)

        progress.send(tokens, ids, all_scores)
        length = ids.shape[1]
        if length <= safe_length:
            logits = step(tokens, length)
        arrived = progress.receive(length)
        if streamer is not None:
            streamer.put(arrived.clone())
        if all(progress.finished):
            break
        if length > safe_length:
            logits = step(tokens, length)
    if streamer is not None:
        streamer.end()
    return ids, all_scores, all_logits
