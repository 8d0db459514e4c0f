"""Map offsets in a built program to lines of the user's source."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from opkiln.sim.cuda.toolkit import include_dirs
from opkiln.sim.toolchain import scratch_folder

_NOT_THE_USERS = (f"{Path(__file__).resolve().parent}/", "/usr/include/", "/usr/lib/")
_LINE = re.compile(r"(.*):([1-9]\d*)(?: \(discriminator \d+\))?")


class Line(NamedTuple):
    file: str
    number: int


_Paths = dict[int, list[Line]]


def find_symbolizer() -> Callable[[bytes, list[int]], _Paths] | None:
    """Use addr2line, which comes with a system's compiler, or else the `cc` extra's library."""
    if program := shutil.which("addr2line") or shutil.which("llvm-addr2line"):
        return functools.partial(_by_addr2line, program)
    return _by_symbolic if importlib.util.find_spec("symbolic") else None


def source_lines(image: bytes, offsets: Iterable[int]) -> dict[int, Line]:
    """Map each offset to the innermost line that is the user's. Some offsets have none."""
    return {offset: path[0] for offset, path in inlined_lines(image, offsets).items()}


def inlined_lines(image: bytes, offsets: Iterable[int]) -> dict[int, tuple[Line, ...]]:
    """Map each offset to its line, followed by the lines of the inlined calls that led there."""
    wanted = sorted(set(offsets) - {0})
    if not wanted or not image or not (symbolizer := find_symbolizer()):
        return {}
    return {
        offset: users
        for offset, path in symbolizer(image, wanted).items()
        if (users := tuple(line for line in path if line.number and _is_the_users(line.file)))
    }


def _by_addr2line(program: str, image: bytes, offsets: list[int]) -> _Paths:
    with scratch_folder() as folder:
        (folder / "image").write_bytes(image)
        listing = subprocess.run(
            [program, "--addresses", "--inlines", "-e", folder / "image"],
            input="\n".join(map(hex, offsets)).encode(),
            capture_output=True,
        ).stdout
    paths: _Paths = {}
    offset = 0
    for row in os.fsdecode(listing).split("\n"):
        if re.fullmatch("0x[0-9a-f]+", row):
            offset = int(row, 16)
        elif match := _LINE.fullmatch(row):
            paths.setdefault(offset, []).append(Line(match[1], int(match[2])))
    return paths


def _by_symbolic(image: bytes, offsets: list[int]) -> _Paths:
    archive = importlib.import_module("symbolic.debuginfo").Archive.from_bytes(image)
    table = next(archive.iter_objects()).make_symcache()
    return {
        offset: [Line(at.full_path, at.line) for at in table.lookup(offset) if at.full_path]
        for offset in offsets
    }


def _is_the_users(file: str) -> bool:
    return not (
        os.path.realpath(file).startswith((*_NOT_THE_USERS, *map(str, include_dirs())))
        or "/include/c++/" in file
        or "/torch/include/" in file
        or "/ziglang/" in file
    )
