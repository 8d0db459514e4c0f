"""Join kernel files and the headers they include into one text.

That text is all that a compiler sees, so it is also all that a cache key needs of the sources.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from opkiln.core.errors import CompileError

_INCLUDE = re.compile(r'#include "([^"]+)"')


@functools.cache
def joined(files: tuple[Path, ...], include_dirs: tuple[Path, ...]) -> str:
    """`files` with each `#include "..."` expanded once. `#line` keeps messages pointing home."""
    seen: set[Path] = set()

    def lines(path: Path) -> Iterator[str]:
        if path in seen:
            return
        seen.add(path)
        yield line_directive(1, path)
        for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), start=1):
            if include := _INCLUDE.match(line):
                yield from lines(_find(include[1], (path.parent, *include_dirs), path, number))
                yield line_directive(number + 1, path)
            else:
                yield "" if line == "#pragma once" else line

    return "".join(f"{line}\n" for file in files for line in lines(file.resolve()))


def code_lines(files: Iterable[Path]) -> int:
    """Count the lines that are not blank or comment, with those of an operator's own headers."""
    found, total = list(files), 0
    for file in found:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        if file.parent.name != "include":
            names = _INCLUDE.findall(text)
            near = (
                file.parent / n if n.startswith("../") else file.with_name(Path(n).name)
                for n in names
            )
            beside = map(Path.resolve, near)
            found += [header for header in beside if header.is_file() and header not in found]
        comment = "#" if file.suffix == ".py" else "//"
        lines = map(str.strip, re.sub(r'(?s)""".*?"""', "", text).splitlines())
        total += sum(bool(line) and not line.startswith(comment) for line in lines)
    return total


def line_directive(number: int, path: Path) -> str:
    plain = (b for b in os.fsencode(path))
    name = "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in plain)
    return f'#line {number} "{name}"'


def _find(name: str, folders: tuple[Path, ...], includer: Path, number: int) -> Path:
    for folder in folders:
        if (folder / name).is_file():
            return (folder / name).resolve()
    raise CompileError(f"{includer}:{number}: cannot find the header {name!r}")
