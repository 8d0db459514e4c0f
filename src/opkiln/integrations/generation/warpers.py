"""Sampling's usual warpers as one graph, since their dozens of launches can outlast a step."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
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

    def in_one(self, processors: list[Any]) -> list[Any]:
        """Return the processors, with one function in place of the warpers that end the list."""
        first = len(processors)
        while first and type(processors[first - 1]) in _PURE:
            first -= 1
        if warpers := processors[first:]:
            return [*processors[:first], lambda _, scores: self._warped(warpers, scores).clone()]
        return processors

    @torch.inference_mode()
    def _warped(self, warpers: list[Any], scores: Tensor) -> Tensor:
        settings = [scores.shape, scores.dtype, *((type(w), dict(vars(w))) for w in warpers)]
        if settings != self._settings:
            self._settings, self._scores = [], scores.clone()
            warp = functools.partial(LogitsProcessorList(warpers), None, self._scores)
            self._replay, self._settings = captured(warp, self._pool), settings
        self._scores.copy_(scores)
        return self._replay()
