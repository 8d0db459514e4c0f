"""Find a layout of shared memory that ends a bank conflict, by trying each on a warp."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opkiln.sim.cuda.effort import WarpAccess

Lanes = Sequence[int | None]
_PASS_BYTES = 128  # The 32 banks serve 4 bytes each.


class Array(NamedTuple):
    """A declaration in shared memory. What the source does not settle is None."""

    rank: int
    element_bytes: int | None
    row_length: int | None


class Remedy(NamedTuple):
    hint: str
    share_saved: float  # of the extra passes


def extra_passes(lanes: Lanes, width: int) -> int:
    """Count as `conflicts` in the simulator's requests.h does."""
    unit = max(width, 4)
    together = _PASS_BYTES // unit
    groups = (lanes[first : first + together] for first in range(0, 32, together))
    pieces = ({at // unit for at in group if at is not None} for group in groups)
    return sum(max(Counter(p % together for p in own).values()) - 1 for own in pieces if own)


def is_one_run(warp: WarpAccess) -> bool:
    """Tell whether most lanes touch what follows the data of the lane before."""
    active = [at for at in warp.lanes if at is not None]
    steps = [abs(b - a) == warp.width for a, b in itertools.pairwise(active)]
    return sum(steps) > len(steps) / 2


def remedy(warp: WarpAccess, array: Array | None) -> Remedy | None:
    """Return the first change that saves at least half of the extra passes, if there is one."""
    before, unit = extra_passes(warp.lanes, warp.width), max(warp.width, 4)
    if not before:
        return None
    element = (array and array.element_bytes) or warp.width
    name = warp.variable.split()[-1] if array else "the array"

    def saved(run: int, padding: int) -> float:
        """Return the share that is saved if `padding` bytes follow each `run` of bytes."""
        moved = [at if at is None else at + at // run * padding for at in warp.lanes]
        return 1 - extra_passes(moved, warp.width) / before

    if array and array.rank > 1:
        active = [at for at in warp.lanes if at is not None]
        step = math.gcd(*(at - active[0] for at in active if (at - active[0]) % _PASS_BYTES == 0))
        if row := array.row_length * element if array.row_length else step:
            paddings = range(max(unit, element), _PASS_BYTES // 2 + 1, max(unit, element))
            best = max(paddings, key=lambda padding: saved(row, padding), default=0)
            if (share := saved(row, best)) >= 0.5:
                count = best // element
                hint = f"make each row of {name} {count} element{'s' * (count > 1)} longer"
                if not array.row_length:
                    hint = f"if lanes that are {row} bytes apart lie in different rows, {hint}"
                return Remedy(
                    f"{hint}, which leaves {before * (1 - share):.0f} extra passes", share
                )
    for run in (_PASS_BYTES << shift for shift in range(8)):
        if (share := saved(run, unit)) >= 0.75:
            count, gap = run // element, max(1, unit // element)
            index = f"i + i / {count}" + f" * {gap}" * (gap > 1)
            where = "a row of " * bool(array and array.rank > 1) + name
            hint = f"let neighbouring lanes use neighbouring elements, or lengthen {where} and "
            hint += (
                f"keep element i at {index}, which leaves {before * (1 - share):.0f} extra passes"
            )
            return Remedy(hint, share)
    return None
