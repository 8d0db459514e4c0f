"""The decoders of one model: built on first use, lent to one call at a time, and kept if small."""

import threading
from typing import Any

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.integrations.generation import coverage
from opkiln.integrations.generation.decoder import Decoder
from opkiln.integrations.generation.recording import Uncovered

MOST_KEPT = 4
KEPT_SHARE = 1 / 16  # of the device's memory, for the caches of idle decoders
LEAST_TOKENS = 1024  # for a whole batch, so that most later calls fit the same decoder
FIRST_NEW_TOKENS = 1024  # A longer answer makes the cache grow.


def capacity_for(batch: int, length: int, max_length: int) -> int:
    """Round up to a power of two, or from 512 on to a quarter of one."""
    needed = max(
        min(max_length - 1, max(length + FIRST_NEW_TOKENS, 2 * length)), LEAST_TOKENS // batch, 8
    )
    unit = power_of_two_from(needed) // (4 if needed > 256 else 1)
    return ceil_div(needed, unit) * unit


class Decoders:
    """Those of a model in one state, which `fingerprint` describes."""

    def __init__(self, fingerprint: list[Any], device: torch.device) -> None:
        self.fingerprint, self._device = fingerprint, device
        self.refusal: str | None = None  # This says why the model's step could not be recorded.
        self._lock = threading.Lock()
        # A decoder stays with its stream, on which its last step may still be running.
        self._idle: list[tuple[Any, Decoder]] = []

    def lend(self, model: Any, keywords: dict[str, Any], batch: int, capacity: int) -> Decoder:
        with self._lock:
            for at, (stream, decoder) in enumerate(self._idle):
                fits = decoder.batch == batch and capacity <= decoder.capacity <= 8 * capacity
                if fits and stream == self._stream():
                    return self._idle.pop(at)[1]
        try:
            decoder = Decoder(model, keywords, batch, capacity)
            if coverage.fingerprint(list(model.modules())) != self.fingerprint:
                raise Uncovered("the model's forward changes the model")
        except Uncovered as reason:
            self.refusal = str(reason)
            raise
        return decoder

    def give_back(self, decoder: Decoder) -> None:
        with self._lock:
            self._idle = [(self._stream(), decoder), *self._idle[: MOST_KEPT - 1]]
            while sum(each.nbytes for _, each in self._idle) > KEPT_SHARE * memory_of(self._device):
                self._idle.pop()

    def _stream(self) -> Any:
        return torch.cuda.current_stream() if self._device.type == "cuda" else None


class Keeper:
    """Keeps a model's decoders for as long as the model stays as it is."""

    def __init__(self) -> None:
        self._decoders: Decoders | None = None

    def decoders_of(self, model: Any) -> Decoders:
        modules, decoders = list(model.modules()), self._decoders
        if reason := coverage.why_not_the_model(model, modules):
            raise Uncovered(reason)
        fingerprint = coverage.fingerprint(modules)
        if decoders is None or fingerprint != decoders.fingerprint:
            self._decoders = decoders = Decoders(fingerprint, model.device)
        if decoders.refusal:
            raise Uncovered(decoders.refusal)
        return decoders


def memory_of(device: torch.device) -> float:
    return (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else torch.inf
    )
