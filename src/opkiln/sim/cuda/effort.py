"""These records hold what CUDA kernels did, in the terms of the cost model in native/cost.h."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from opkiln.sim.lines import Line


class Effort(NamedTuple):
    """Counts that add up over lines and blocks. `Effort` in native/cost.h describes each."""

    float_instructions: float = 0
    double_instructions: float = 0
    other_instructions: float = 0
    divergent_instructions: float = 0
    tensor_products: float = 0
    requests: float = 0
    lines: float = 0
    sectors: float = 0
    needed_sectors: float = 0
    l2_reads: float = 0
    l2_writes: float = 0
    dram_sectors: float = 0
    dram_bytes_used: float = 0
    partial_writes: float = 0
    l2_waits: float = 0
    dram_waits: float = 0
    round_trips: float = 0
    shared_requests: float = 0
    shared_passes: float = 0
    conflict_passes: float = 0
    atomics: float = 0
    queued_atomics: float = 0
    repeated_passes: float = 0
    barriers: float = 0

    @staticmethod
    def sum(efforts: Iterable["Effort"]) -> "Effort":
        return Effort(*map(sum, zip(*efforts, strict=True)))

    @property
    def instructions(self) -> float:
        return self.float_instructions + self.double_instructions + self.other_instructions


class Geometry(NamedTuple):
    blocks: float
    warps: float  # of a block
    resident: float  # blocks that fit one SM
    imbalance: float = 1  # the work of a block's busiest warp, over that of its average one


@dataclass(frozen=True)
class WarpAccess:
    """The first of the worst requests that one instruction made."""

    space: str
    access: str
    width: int
    variable: str
    lanes: tuple[int | None, ...]  # Each has its offset in the variable, or None if it is idle.


@dataclass(frozen=True)
class Spot:
    """A memory instruction, which has a `warp`, or a run of other instructions."""

    path: tuple[Line, ...]  # its line, and then the calls that led there from the kernel
    effort: Effort
    warp: WarpAccess | None = None


@dataclass(frozen=True)
class Resources:
    registers: int
    spilled_bytes: int
    stack_bytes: int


@dataclass(frozen=True)
class Series:
    """The launches of a kernel with one configuration. Efforts are those of an average launch."""

    kernel: str
    at: Line  # the first launch
    launches: int
    threads: int
    shared_bytes: int
    geometry: Geometry
    effort: Effort
    spots: tuple[Spot, ...]
    compiled: Resources | None = None  # Only Triton's compiler has run by the time of a launch.

    @property
    def is_triton(self) -> bool:
        return self.compiled is not None
