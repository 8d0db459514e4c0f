"""Point the lines of source code that a script holds in a string back at the script."""

import difflib
import linecache
import traceback
from pathlib import Path

from opkiln.core.sources import line_directive

_OURS = str(Path(__file__).parents[3])


def with_script_lines(source: str, label: str) -> str:
    """Add #line directives to `source`. Lines that no script has are counted under `label`.

    The string may have been joined from pieces, formatted or escaped, so its lines are matched with
    those of each file on the call stack, and of each cell of a notebook.
    """
    lines = source.split("\n")
    cells = [name for name, entry in linecache.cache.items() if entry[1:2] == (None,)]
    callers = [frame.filename for frame in traceback.extract_stack()]
    scripts = [
        name
        for name in dict.fromkeys([*cells, *callers])
        if not name.startswith(_OURS) and "-packages/" not in name
    ]
    matches = [(name, _blocks(lines, linecache.getlines(name))) for name in reversed(scripts)]
    script, blocks = max(matches, key=lambda m: sum(b.size for b in m[1]), default=("", []))
    places = {0: (1, Path(label))}
    for number, (start, script_start, _) in enumerate(blocks):
        # The lines just before a block are its own if it is the first, or if they continue into it.
        back = start if number == 0 and start <= min(1, script_start) else 0
        while start > back and lines[start - back - 1].endswith("\\"):
            back += 1
        places[start - back] = max(script_start - back + 1, 1), Path(script)
    return "\n".join(
        f"{line_directive(*places[at])}\n{line}" if at in places else line
        for at, line in enumerate(lines)
    )


def _blocks(lines: list[str], script: list[str]) -> list[difflib.Match]:
    """Return the runs of lines that both have, apart from those that chance would explain."""
    own, theirs = ([line.strip() for line in each] for each in (lines, script))
    blocks = difflib.SequenceMatcher(None, own, theirs, autojunk=False).get_matching_blocks()
    return [b for b in blocks if len("".join(own[b.a : b.a + b.size])) >= 12]
