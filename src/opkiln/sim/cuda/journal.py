"""Read what simulated host code asked of the device, as native/journal.h wrote it."""

import json
from dataclasses import dataclass

from opkiln.sim.lines import Line, source_lines


@dataclass(frozen=True)
class Event:
    event: str  # "launch", "wait", "allocation", "download" or "timer"
    at: Line
    # The other fields apply only to a launch.
    kernel: str = ""
    blocks: int = 0
    threads: int = 0  # in a block
    shared_bytes: int = 0


def read_journal(text: str, image: bytes) -> list[Event]:
    """Parse a journal. Events get their lines from `image`, the program or library that ran."""
    records = [json.loads(row) for row in text.split("\n")[:-1]]
    offsets = [at for record in records for at in record["frames"]]
    lines = source_lines(image, offsets)
    events = []
    for record in records:
        places = [lines[at] for at in record.pop("frames") if at in lines]
        # A launch is noted from inside its kernel, whose caller is the line with <<< >>>.
        if record["event"] == "launch":
            places = places[1:] or places
        events.append(Event(at=places[0] if places else Line("", 0), **record))
    return events
