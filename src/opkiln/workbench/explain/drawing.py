"""Lay out the picture of one warp's access: which lane touches which sector or bank."""

from typing import NamedTuple

from opkiln.sim.cuda.effort import WarpAccess
from opkiln.workbench.explain.banks import extra_passes

_WIDTH = 768


class Target(NamedTuple):
    """A sector or a bank, as a box."""

    x: float
    width: float
    label: str
    title: str
    parts: list[tuple[float, float]]  # Each filled part has an x and a width.
    is_wasteful: bool


class Drawing(NamedTuple):
    caption: str
    unit: str
    links: list[tuple[int, Target | None]]  # one for each lane
    targets: list[Target]


def draw(warp: WarpAccess) -> Drawing:
    active = [at for at in warp.lanes if at is not None]
    caption = f"One warp's {warp.access}: {len(active)} lanes of {warp.width} bytes "
    if warp.space == "shared":
        targets = _banks(warp, active)
        caption += f"take {extra_passes(warp.lanes, warp.width)} extra passes. "
        caption += "The number on a bank counts the different words that it has to serve."
    else:
        targets = _sectors(warp, active)
        caption += f"touch {len(targets)} sector{'s' * (len(targets) > 1)} of 32 bytes. "
        caption += "The filled part of a sector is what the warp uses."

    def target_of(at: int) -> Target:
        return targets[at // 4 % 32 if warp.space == "shared" else at // 32]

    links = [(lane, None if at is None else target_of(at)) for lane, at in enumerate(warp.lanes)]
    unit = "bank" if warp.space == "shared" else "sector"
    return Drawing(caption, unit, links, list(targets.values()))


def _banks(warp: WarpAccess, active: list[int]) -> dict[int, Target]:
    words = {at // 4 + i for at in active for i in range(max(1, warp.width // 4))}
    step, fewest, targets = _WIDTH / 32, max(1, warp.width // 4), {}
    for bank in range(32):
        count, x = sum(word % 32 == bank for word in words), bank * step + 1
        title, parts = f"bank {bank}: {count} words", [(x, step - 2)] * bool(count)
        targets[bank] = Target(x, step - 2, str(count or ""), title, parts, count > fewest)
    return targets


def _sectors(warp: WarpAccess, active: list[int]) -> dict[int, Target]:
    numbers = sorted({at // 32 for at in active})
    step, targets = _WIDTH / max(len(numbers), 4), {}
    for place, number in enumerate(numbers):
        starts = sorted({at % 32 for at in active if at // 32 == number})
        x, byte = (_WIDTH - step * len(numbers)) / 2 + place * step + 1, (step - 2) / 32
        parts = [(x + start * byte, warp.width * byte) for start in starts]
        title = f"bytes {32 * number:,} to {32 * number + 31:,} of the {warp.variable}"
        targets[number] = Target(x, step - 2, "", title, parts, len(starts) * warp.width < 32)
    return targets
