"""Find the places where host code makes the device idle."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from opkiln.sim.cuda.journal import Event
from opkiln.sim.lines import Line

WAIT_US = 10  # The device idles for about this long when the host has waited for it.
_FEWEST_IN_A_PROGRAM = 8
_CAUSES = {
    "wait": ("waits for the device", "drop it: the stream already orders the work"),
    "download": ("copies to the host, which waits", "finish the work in a kernel"),
    "allocation": ("allocates device memory, which waits", "keep the scratch from call to call"),
}


class Stall(NamedTuple):
    at: Line
    message: str
    hint: str
    us: float


def stalls(events: Sequence[Event], is_one_call: bool, has_host_clock: bool = False) -> list[Stall]:
    """In one call of an operator every wait counts. In a program, only a repeated one does.

    A program's wait is left alone if a timer may need it, or if no launch follows it.
    """
    counts: Counter[tuple[str, Line]] = Counter()
    since_launch: dict[tuple[str, Line], int] = {}
    for each in events:
        if each.event == "launch":
            counts.update(since_launch if is_one_call else since_launch.keys())
            since_launch = {}
        elif each.event == "timer":
            since_launch = {key: count for key, count in since_launch.items() if key[0] != "wait"}
        elif each.event != "wait" or not has_host_clock:
            since_launch[each.event, each.at] = since_launch.get((each.event, each.at), 0) + 1
    if is_one_call:
        counts.update(since_launch)
    found = []
    for (event, at), count in counts.items():
        if is_one_call or count >= _FEWEST_IN_A_PROGRAM:
            what, hint = _CAUSES[event]
            message = f"the host {what} {'in every call' if is_one_call else f'{count} times'}; "
            message += f"the device then idles for about {WAIT_US} us until the next launch "
            message += "arrives, where PyTorch and Triton queue ahead"
            found.append(Stall(at, message, hint, WAIT_US * count))
    return found
