"""Map offsets in a built program to lines of the user's source."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from opkiln.sim.cuda.toolkit import include_dirs
from opkiln.sim.toolchain import scratch_folder

_NOT_THE_USERS = (f"{Path(__file__).resolve().parent}/", "/usr/include/", "/usr/lib/")
_LINE = re.compile(r"(.*):([1-9]\d*)(?: \(discriminator \d+\))?")


class Line(NamedTuple):
    file: str
    number: int


def find_symbolizer() -> str | None:
    """Find addr2line, which is part of binutils and so comes with every system compiler."""
    return shutil.which("addr2line") or shutil.which("llvm-addr2line")


def source_lines(image: bytes, offsets: Iterable[int]) -> dict[int, Line]:
    """Map each offset to the innermost line that is the user's. Some offsets have none."""
    return {offset: path[0] for offset, path in inlined_lines(image, offsets).items()}


def inlined_lines(image: bytes, offsets: Iterable[int]) -> dict[int, tuple[Line, ...]]:
    """Map each offset to its line, followed by the lines of the inlined calls that led there."""
    wanted = sorted(set(offsets) - {0})
    if not wanted or not image or not (symbolizer := find_symbolizer()):
        return {}
    with scratch_folder() as folder:
        (folder / "image").write_bytes(image)
        listing = subprocess.run(
            [symbolizer, "--addresses", "--inlines", "-e", folder / "image"],
            input="\n".join(map(hex, wanted)).encode(),
            capture_output=True,
        ).stdout
    lines: dict[int, tuple[Line, ...]] = {}
    offset = 0
    for row in os.fsdecode(listing).split("\n"):
        if re.fullmatch("0x[0-9a-f]+", row):
            offset = int(row, 16)
        elif (match := _LINE.fullmatch(row)) and _is_the_users(match[1]):
            lines[offset] = (*lines.get(offset, ()), Line(match[1], int(match[2])))
    return lines


def _is_the_users(file: str) -> bool:
    return not (
        os.path.realpath(file).startswith((*_NOT_THE_USERS, *map(str, include_dirs())))
        or "/include/c++/" in file
        or "/torch/include/" in file
        or "/ziglang/" in file
    )
