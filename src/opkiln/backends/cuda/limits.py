"""What a plan may ask of a GPU: what the device reports, or else what its architecture has."""

import re

from opkiln.core.call import Target
from opkiln.core.tuning import Hardware

OLDEST_ARCH = 75
WARP, WARPGROUP = 32, 128  # in threads


def most_shared_bytes(target: Target, residents: int = 1) -> int:
    """Return the most shared memory that a block may have, if an SM is to hold so many blocks."""
    alone = target.shared_bytes or {75: 64, 80: 163, 90: 227, 100: 227}.get(target.arch, 99) * 1024
    return (alone + 1024) // residents - 1024  # The SM keeps 1 KB more for each block.


def largest_cluster(target: Target) -> int:
    return target.largest_cluster or (1 if target.arch < 90 else 16 if target.arch == 90 else 8)


def has_weak_tensor_cores(target: Target) -> bool:
    """An H20's do three times its float32 rate, and an H100's fifteen. Only the name tells."""
    return isinstance(target, Hardware) and bool(re.search(r"\bH20\b", target.name))
