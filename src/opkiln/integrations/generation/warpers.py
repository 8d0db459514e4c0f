"""Sampling's usual warpers as one graph, since their dozens of launches can outlast a step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from opkiln.integrations.generation.capture import captured

# These depend only on the scores and on their own numbers.
_PURE = (MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper)


class Warpers:
    """Keeps the graph for the latest settings."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._settings: list[Any] = []
        self._replay: Callable[[], Tensor]

    @torch.inference_mode()
    def in_one(self, processors: list[Any], logits: Tensor) -> list[Any]:
        """Return the processors, with this object in place of the warpers that end the list."""
        first = len(processors)
        while first and type(processors[first - 1]) in _PURE:
            first -= 1
        if not (warpers := processors[first:]):
            return processors
        if (settings := [(type(each), dict(vars(each))) for each in warpers]) != self._settings:
            self._settings, self._scores = [], logits.to(torch.float32, copy=True)

            def warp(scores: Tensor = self._scores) -> Tensor:
                for warper in warpers:
                    scores = warper(None, scores)
                return scores

            self._replay, self._settings = captured(warp, self._pool), settings
        return [*processors[:first], self]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        with torch.inference_mode():
            self._scores.copy_(scores)
            warped = self._replay()
        return warped.clone()
