"""What a plan may ask of a GPU: what the device reports, or else what its architecture has."""

import re

from opkiln.core.call import Target
from opkiln.core.tuning import Hardware


def most_shared_bytes(target: Target) -> int:
    """Return the most shared memory that one block may have."""
    return target.shared_bytes or {75: 64, 80: 163, 90: 227, 100: 227}.get(target.arch, 99) * 1024


def largest_cluster(target: Target) -> int:
    return target.largest_cluster or (1 if target.arch < 90 else 16 if target.arch == 90 else 8)


def has_weak_tensor_cores(target: Target) -> bool:
    """An H20's do three times its float32 rate, and an H100's fifteen. Only the name tells."""
    return isinstance(target, Hardware) and bool(re.search(r"\bH20\b", target.name))
