"""A Triton kernel to a cubin. This needs no GPU, and a hit in the cache needs no Triton."""

import functools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

from opkiln.backends.triton.steps import Specialization
from opkiln.backends.triton.workers import WorkerFailed, ask, tool_settings, triton_version
from opkiln.core.cache import cached
from opkiln.core.errors import CompileError
from opkiln.core.plan import NULL, Launch, Source

OLDEST_ARCH = 80
_PACKAGE = Path(__file__).parents[2]
_CHILD = Path(__file__).with_name("child")
_IMPORT = re.compile(r"^from opkiln\.([\w.]+) import", re.MULTILINE)


@dataclass(frozen=True)
class Binary:
    symbol: str
    warps: int
    shared_bytes: int
    ptx: str
    cubin: bytes


def compile_kernel(source: Source, arch: int) -> Binary:
    assert isinstance(source, Specialization)

    def build() -> bytes:
        try:
            facts, cubin = ask("compile", source.request, arch)
        except WorkerFailed as error:
            raise CompileError(f"Triton cannot compile {source.entry}: {error}") from None
        return json.dumps(facts).encode() + b"\0" + cubin

    texts = map(_text, with_imports((*source.files, _CHILD / "compile.py")))
    key = [source.request, str(arch), triton_version(), repr(tool_settings()), *texts]
    entry = cached("triton", key, build)
    facts, cubin = entry.split(b"\0", 1)
    return Binary(**json.loads(facts), cubin=cubin)


def for_the_driver(step: Launch, binary: Binary) -> Launch:
    """Complete a launch with what only the compiler could decide."""
    # Every kernel ends with two pointers, to scratch of Triton's own and of its profiler's.
    return replace(
        step,
        arguments=(*step.arguments, NULL, NULL),
        block=(32 * binary.warps, 1, 1),
        shared_bytes=binary.shared_bytes,
    )


def with_imports(files: tuple[Path, ...]) -> list[Path]:
    """`files`, and the modules of this package that they import."""
    found = list(files)
    for file in found:
        names = _IMPORT.findall(_text(file))
        imported = (_PACKAGE.joinpath(*name.split(".")).with_suffix(".py") for name in names)
        found += [each for each in imported if each not in found]
    return found


@functools.cache
def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig")
