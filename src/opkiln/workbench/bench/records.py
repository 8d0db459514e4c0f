"""These are the records of a benchmark, and their fields are those of `opkiln bench --json`."""

from dataclasses import dataclass
from enum import StrEnum

from opkiln.core.tensors import Shape


class Role(StrEnum):
    """Whose implementation an entry is. Code decides by this; the entry's name is only shown."""

    OURS = "opkiln"
    SMALL_PAGES = "small-pages"  # This is our default CPU kernel, run without huge pages.
    GUEST = "user"
    EAGER = "eager"  # This is plain PyTorch, against which a machine's drift is measured.
    PEER = "peer"

    @property
    def is_peer(self) -> bool:
        return self in (Role.EAGER, Role.PEER)


@dataclass
class Entry:
    """One implementation's result on one workload. Times are in microseconds."""

    name: str
    role: Role
    variant: str | None = None  # None for a peer
    default: bool = False
    status: str = "ok"  # or "wrong", "failed" (it raised) or "skipped" (it does not apply)
    message: str = ""
    first_call_ms: float | None = None
    median_us: float | None = None
    low_us: float | None = None
    high_us: float | None = None
    host_us: float | None = None
    speedup: float | None = None  # This is the best peer's time over this entry's.
    share_of_limit: float | None = None
    backend: str | None = None  # None for a peer
    tuned: dict[str, int] | None = None  # the saved parameters that it ran with
    kernel_lines: int | None = None
    simulated: bool = False  # a user's kernel with no hardware, which is only verified
    # These are counts of the BANG C simulator.
    tasks: str | None = None
    nram_bytes: int | None = None
    gdram_bytes: int | None = None
    times_least_bytes: float | None = None
    estimated_us: float | None = None

    @property
    def spread(self) -> float | None:
        """Return half of the interquartile range, as a share of the median."""
        if not self.median_us or self.low_us is None or self.high_us is None:
            return None
        return (self.high_us - self.low_us) / 2 / self.median_us


@dataclass
class Row:
    """The results of every implementation on one workload."""

    op: str
    backend: str
    shape: Shape
    dtype: str
    note: str
    backward: bool
    entries: list[Entry]
    bytes: int = 0
    flops: int = 0
    limit_us: float | None = None
    # The limit is computed from these two rates.
    bytes_per_second: float | None = None
    flops_per_second: float | None = None

    @property
    def failed(self) -> bool:
        return any(not e.role.is_peer and e.status in ("wrong", "failed") for e in self.entries)
