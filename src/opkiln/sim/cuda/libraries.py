"""Supply the CUDA libraries' functions that a program calls, or say where one is not modelled."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.sim import toolchain
from opkiln.sim.cuda import toolkit
from opkiln.sim.cuda.cards import how_to_get
from opkiln.sim.elf import ElfFile

_SOURCES = Path(__file__).with_name("references")
_CUDA_FUNCTION = re.compile(
    r"(cu(da|blas|rand|fft|sparse|solver|dnn)?|nccl|nvrtc|nvml)[A-Z]\w*|__cuda\w+|npp\w+"
)
# -l may name these, and the simulator has what it has of them anyway.
_CUDA_LIBRARY = re.compile(
    r"(cuda(rt|devrt)?|cublas(Lt)?|cu(rand|fft|sparse|solver|dnn|libos)|nccl|nvrtc|nvToolsExt)(_static)?"
)


def digest() -> str:
    """Return a part of a cache key that stands for the libraries."""
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    return f"{toolchain.digest(sources)} {toolkit.find_library('libcurand')}"


def linker_flags(libraries: Sequence[str]) -> list[str]:
    return [f"-l{name}" for name in libraries if not _CUDA_LIBRARY.fullmatch(name)]


def supply(
    objects: Sequence[ElfFile], runtime: toolchain.RuntimeLibrary
) -> tuple[list[bytes], list[str]]:
    """Return more object files, and flags for the linker, that define what `objects` lack."""
    wanted = {s.name for each in objects for s in each.symbols if not s.section}
    wanted = set(filter(_CUDA_FUNCTION.fullmatch, wanted)) - _exports(runtime)
    files, flags = [], []
    if any(name.startswith("cublas") for name in wanted):
        files.append(_built("cublas.cpp", runtime))
    if any(name.startswith("curand") for name in wanted) and (
        real := toolkit.find_library("libcurand")
    ):
        files.append(_built("curand.cpp", runtime))
        flags += [str(real), "-Xlinker", "-rpath", "-Xlinker", str(real.parent), "-ldl"]
        wanted = {name for name in wanted if not re.match("curand(?!Generate)", name)}
    for each in (*objects, *map(ElfFile, files)):
        wanted -= {s.name for s in each.symbols if s.section}
    return files + ([_stubs(sorted(wanted))] if wanted else []), flags


@functools.cache
def _exports(runtime: toolchain.RuntimeLibrary) -> frozenset[str]:
    return frozenset(s.name for s in ElfFile(runtime.image()).symbols if s.section)


def _built(name: str, runtime: toolchain.RuntimeLibrary) -> bytes:
    """It has no lines of its own, so a finding names the line that called it."""
    build = functools.partial(
        toolchain.compile_file, _SOURCES / name, runtime, ["-g0", "-O2", "-ftree-vectorize"]
    )
    return cached("sim", [name, digest(), *toolchain.identity(runtime)], build)


def _stubs(names: Sequence[str]) -> bytes:
    """Calling one of these is a finding. libcu++ names some after the card that they need."""
    lines = ["namespace oksim { void unsupported(const char*, const char*); }"]
    for name in names:
        needs = re.search(r"(?i)sm_?(\d+)", name)
        what = f"{name}, which the simulator does not model"
        words = ", ".join(map(json.dumps, (what, how_to_get(int(needs[1])) if needs else "")))
        lines.append(f'extern "C" void {name}() {{ oksim::unsupported({words}); }}')
    return toolchain.compile_unit("\n".join(lines), False, ["-c", "-g0", "-O0"])
