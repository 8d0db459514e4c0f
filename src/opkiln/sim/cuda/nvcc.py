"""Run nvcc on a user's code: to build it for a GPU, or only to ask whether it is valid CUDA.

nvcc hands its command line to a shell, so the user's paths and macros stay in staged files.
"""

import contextlib
import ctypes.util
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.host_compiler import NO_TOOL, HostCompiler, check_machine
from opkiln.sim.cuda import toolkit
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.staging import Program, includes_in, stage, staged_text
from opkiln.sim.toolchain import scratch_folder

_LANGUAGE = ("--extended-lambda", "--expt-relaxed-constexpr")
_LIBRARY_OF_HEADER = re.compile(
    r"(cublasLt|cublas|cufft|curand|cusparse|cusolver)(?!_kernel)|(cuda)\.h"
)
_NEEDS_LINKING = re.compile(r"separate compilation|relocatable device code|Unresolved extern")
# An instruction that the card lacks is an error only if a thread reaches it.
_WRONG_CARD = re.compile(
    r"ptxas .*(requires \.target|not supported on \.target|aborted due to errors)"
)
_PYTORCH = re.compile(r"(torch|ATen|c10|pybind11)/")


def _link_flags(source: str) -> list[str]:
    """Return nvcc's flags for the CUDA libraries whose headers this source includes."""
    found = filter(None, map(_LIBRARY_OF_HEADER.match, includes_in(source)))
    return [_library_flag(name) for name in dict.fromkeys(each[1] or each[2] for each in found)]


def _library_flag(name: str) -> str:
    """pip's libraries, and often the driver's, have only their versioned names."""
    if name == "cuda":
        return (
            "-Xlinker=-l:libcuda.so.1"
            if ctypes.util.find_library(name)
            else "-Xlinker=--unresolved-symbols=ignore-all"
        )
    found = toolkit.find_library(f"lib{name}")
    return f"-Xlinker={found},-rpath,{found.parent}" if found else f"-l{name}"


def build_program(program: Program, arch: int, folder: Path) -> Path:
    """Build an executable for a GPU, in `folder`."""
    sources, text = [], ""
    for number, unit in enumerate(program.units()):
        (own := folder / str(number)).mkdir()
        staged = stage(unit, own)
        sources.append(
            staged.rename(own / f"{number}{unit.path.suffix.lower()}").relative_to(folder)
        )
        text += staged_text(unit)
    flags = [*_flags(program, arch), "-O2", "-lineinfo", *map(str, sources), "-o", "program"]
    flags += [*_link_flags(text), *map(_library_flag, program.libraries)]
    flags += ["-Xcompiler=-fopenmp"] * ("omp.h" in includes_in(text))
    _build(flags, folder)
    return folder / "program"


def build_library(program: Program, entries: str, arch: int) -> bytes:
    """Build a shared library for a GPU, of the program followed by the C++ code in `entries`."""
    flags = ["-shared", "-Xcompiler=-fPIC", "-O2", "-lineinfo", *_link_flags(staged_text(program))]
    return _built(program, entries, arch, flags)[1]


def assembler_report(program: Program, arch: int) -> str:
    """Return what ptxas says of each kernel's registers and spills."""
    return _built(program, "", arch, ["-cubin", "-Xptxas=-v"])[0]


def _built(program: Program, entries: str, arch: int, flags: Sequence[str]) -> tuple[str, bytes]:
    """Build one file through the cache, and return nvcc's log and its output."""
    if not toolkit.find_nvcc():
        raise OpkilnError(f"building {program.path} for a GPU needs nvcc, from the CUDA toolkit")
    flags = [*_flags(program, arch), *flags]

    def build() -> bytes:
        with scratch_folder() as folder:
            main = stage(program, folder)
            main.write_text(main.read_text("utf-8") + entries, "utf-8")
            log = _build([*flags, main.name, "-o", "out"], folder)
            return log.replace("\0", "").encode() + b"\0" + (folder / "out").read_bytes()

    key = [staged_text(program), entries, *flags, _identity(), *map(str, toolkit.include_dirs())]
    log, _, output = cached("load", key, build).partition(b"\0")
    return log.decode(), output


def _build(flags: Sequence[str], folder: Path) -> str:
    """Build with relocatable device code only if the source needs it, and return nvcc's log."""
    try:
        try:
            return _in_either_standard(flags, folder)
        except CompileError as error:
            if not _NEEDS_LINKING.search(str(error)):
                raise
        return _in_either_standard([*flags, "-rdc=true"], folder)
    except CompileError as error:
        check_machine(str(error), NO_TOOL)
        raise CompileError(_tidied(str(error))) from None


def _in_either_standard(flags: Sequence[str], folder: Path) -> str:
    """Run nvcc under C++17, and else under C++20. If both fail, raise the errors of the first."""
    try:
        return _run(["-std=c++17", *flags], folder)
    except CompileError:
        with contextlib.suppress(CompileError):
            return _run(["-std=c++20", *flags], folder)
        raise


def why_not_asked(program: Program) -> str | None:
    """Say why nvcc cannot vouch for this program, or return None if it can."""
    if os.environ.get("OPKILN_ASK_NVCC") == "0":
        return "OPKILN_ASK_NVCC is 0"
    if not toolkit.find_nvcc():
        return "there is no nvcc (opkiln's `nvcc` extra installs one)"
    headers = (name for unit in program.units() for name in includes_in(staged_text(unit)))
    if program.flags or any(map(_PYTORCH.match, headers)):
        return "it includes a framework's headers"
    if failure := _errors(_flags(program, program.arch or DEFAULT_ARCH), "", _empty_file):
        return f"nvcc does not work here ({failure.splitlines()[0]})"
    return None


def refusal(unit: Program, substitute: Callable[[str], str | None]) -> str:
    """Return nvcc's errors for one .cu file, or nothing if it has none."""
    flags, text = _flags(unit, unit.arch or DEFAULT_ARCH), staged_text(unit)

    def errors_under(standard: str) -> str:
        return _errors([*flags, standard], text, lambda folder: stage(unit, folder, substitute))

    errors = errors_under("-std=c++17")
    return errors if errors and errors_under("-std=c++20") else ""


def _flags(program: Program, arch: int) -> list[str]:
    return [toolkit.arch_flag(arch), *_LANGUAGE, *["-DNDEBUG"] * ("NDEBUG" in program.defines)]


def _empty_file(folder: Path) -> Path:
    (folder / "empty.cu").touch()
    return folder / "empty.cu"


def _errors(flags: Sequence[str], text: str, write: Callable[[Path], Path]) -> str:
    """`write` puts the file into a folder, and `text` stands for its contents in the cache."""
    # --cuda stops before the host's compiler, and -rdc allows calls between files.
    flags = [*flags, "--cuda", "-rdc=true", "-w", "-Xptxas=-O0", "-o", "out"]

    def ask() -> bytes:
        with scratch_folder() as folder:
            try:
                _run([*flags, write(folder).name], folder)
            except CompileError as error:
                lines = (line for line in str(error).splitlines() if not _WRONG_CARD.search(line))
                return _tidied("\n".join(lines)).encode()
        return b""

    return cached("sim", [text, *flags, _identity(), *toolkit.header_flags()], ask).decode()


def _identity() -> str:
    return HostCompiler((toolkit.find_nvcc() or "nvcc",)).identity


def _run(arguments: Sequence[str], folder: Path) -> str:
    """Return what nvcc printed. If it fails, raise CompileError with that."""
    # pip may have the headers of libraries that nvcc's own toolkit lacks.
    headers = filter(
        None, [os.environ.get("CPLUS_INCLUDE_PATH"), *map(str, toolkit.include_dirs())]
    )
    environment = {
        **os.environ,
        "CPLUS_INCLUDE_PATH": os.pathsep.join(headers),
        "TMPDIR": str(folder),
    }
    command = [toolkit.find_nvcc() or "nvcc", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    log = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode:
        check_machine(log)
        raise CompileError(log or f"nvcc ended with status {done.returncode}")
    return log


def _tidied(log: str) -> str:
    """Spell places as the other compilers do, and leave out the names of temporary files."""
    log = re.sub(r"(?m)^(\d+ (catastrophic )?errors? detected.*)?\n", "", f"{log}\n")
    log = re.sub(r"(?m)^(.+?)\((\d+)\): (?=error|catastrophic|note)", r"\1:\2: ", log)
    return re.sub(r"ptxas \S+\.ptx, line \d+; ", "ptxas: ", log).strip()
