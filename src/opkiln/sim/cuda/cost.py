"""Estimate a launch's time on a card. The model itself is native/cost.h, which events also use."""

import ctypes
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from opkiln.core.host_compiler import build_library
from opkiln.core.sources import joined
from opkiln.sim.cuda.cards import CARDS
from opkiln.sim.cuda.effort import Effort, Geometry, Series
from opkiln.sim.toolchain import NATIVE

CONSTANTS = Path(__file__).with_name("cost.json")  # benchmarks/fit_estimates.py writes it.
# An SM's multiply-adds in a cycle: in float32, in float64, and in 16 bits on its tensor cores.
_LANES = {
    75: (64, 2, 512),
    80: (64, 32, 1024),
    86: (128, 2, 512),
    89: (128, 2, 512),
    90: (128, 64, 2048),
}


class Times(NamedTuple):
    """The microseconds that each resource would need alone, and that all of them do together."""

    dram: float
    l2: float
    l1: float
    instructions: float
    tensor_cores: float
    atomics: float
    block_starts: float
    latency: float
    running: float

    @property
    def limit(self) -> str:
        names = ("DRAM", "L2", "L1 and shared memory", "instructions", "tensor cores", "atomics")
        return (*names, "starting blocks", "latency")[self.index(max(self[:-1]))]


@dataclass(frozen=True)
class KernelEstimate:
    """The launches of a CUDA or Triton kernel with one configuration, added up."""

    kernel: str
    file: str
    line: int
    launches: int
    blocks: int  # in each launch
    threads: int
    estimated_us: float
    limited_by: str


class CostModel:
    def __init__(self, arch: int, constants: Mapping[str, float] | None = None) -> None:
        """`constants` are in the order of `Rates` in native/cost.h."""
        self.card = card = CARDS[arch]
        self.constants = constants = constants or fitted()["constants"]
        bytes_per_us = 2 * card.memory_clock_mhz * card.memory_bus_bits / 8
        own = (card.processors, card.clock_mhz, bytes_per_us, *_LANES[arch])
        self.rates = (*own, *constants.values())
        self._rates = doubles(self.rates)

    def times(self, effort: Effort, geometry: Geometry) -> Times:
        times = doubles([0] * len(Times._fields))
        library().oksim_estimate(doubles(effort), doubles(geometry), self._rates, times)
        return Times(*times)

    def estimate(self, series: Series) -> KernelEstimate:
        """Each launch takes what two events around it would give."""
        times = self.times(series.effort, series.geometry)
        launch_us = self.constants["launch_us"]
        limit = times.limit if times.running > launch_us / 4 else "the launch itself"
        shape = series.launches, int(series.geometry.blocks), series.threads
        us = series.launches * (launch_us + times.running)
        return KernelEstimate(series.kernel, *series.at, *shape, us, limit)

    def queue_us(self, all_series: Sequence[Series]) -> float:
        """Return the time of all these launches, if each is queued behind the one before."""
        gap = self.constants["next_launch_us"]
        each = (s.launches * (gap + self.times(s.effort, s.geometry).running) for s in all_series)
        return sum(each) + (self.constants["launch_us"] - gap) * bool(all_series)


def doubles(values: Sequence[float]) -> "ctypes.Array[ctypes.c_double]":
    return (ctypes.c_double * len(values))(*values)


@functools.cache
def fitted() -> dict[str, dict[str, float]]:
    return dict(json.loads(CONSTANTS.read_text("utf-8")))


@functools.cache
def library() -> ctypes.CDLL:
    source = joined((Path(__file__).with_name("native") / "cost_library.cpp",), (NATIVE,))
    return build_library(source, ["-std=c++17", "-O1", "-w", "-lstdc++"])
