"""Run nvcc on a user's program: to build it for a GPU, or only to ask whether it is valid CUDA.

nvcc hands its command line to a shell, so the user's paths and macros stay in staged files.
"""

import ctypes.util
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError
from opkiln.core.host_compiler import HostCompiler, check_machine
from opkiln.sim.cuda import toolkit
from opkiln.sim.cuda.cards import DEFAULT_ARCH
from opkiln.sim.staging import Program, includes_in, stage, staged_text
from opkiln.sim.toolchain import scratch_folder

LANGUAGE = ("--extended-lambda", "--expt-relaxed-constexpr")
_LIBRARY_OF_HEADER = re.compile(
    r"(cublasLt|cublas|cufft|curand|cusparse|cusolver)(?!_kernel)|(cuda)\.h"
)
_NEEDS_LINKING = re.compile(r"separate compilation|relocatable device code|Unresolved extern")
# An instruction that the card lacks is an error only if a thread reaches it.
_WRONG_CARD = re.compile(
    r"ptxas .*(requires \.target|not supported on \.target|aborted due to errors)"
)
_PYTORCH = re.compile(r"(torch|ATen|c10|pybind11)/")


def link_flags(source: str) -> list[str]:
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
    flags += [*link_flags(text), *map(_library_flag, program.libraries)]
    flags += ["-Xcompiler=-fopenmp"] * ("omp.h" in includes_in(text))
    if errors := _in_either_standard(lambda std: _run([std, *flags], folder)):
        if not _NEEDS_LINKING.search(errors):
            raise CompileError(_tidied(errors))
        if errors := _in_either_standard(lambda std: _run([std, *flags, "-rdc=true"], folder)):
            raise CompileError(_tidied(errors))
    return folder / "program"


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
    return _in_either_standard(
        lambda std: _errors([*flags, std], text, lambda to: stage(unit, to, substitute))
    )


def _flags(program: Program, arch: int) -> list[str]:
    return [toolkit.arch_flag(arch), *LANGUAGE, *["-DNDEBUG"] * ("NDEBUG" in program.defines)]


def _in_either_standard(errors_under: Callable[[str], str]) -> str:
    """Return the errors under C++17, unless there are none under C++20."""
    errors = errors_under("-std=c++17")
    return errors and errors_under("-std=c++20") and errors


def _empty_file(folder: Path) -> Path:
    (folder / "empty.cu").touch()
    return folder / "empty.cu"


def _errors(flags: Sequence[str], text: str, write: Callable[[Path], Path]) -> str:
    """`write` puts the file into a folder, and `text` stands for its contents in the cache."""
    # --cuda stops before the host's compiler, and -rdc allows calls between files.
    flags = [*flags, "--cuda", "-rdc=true", "-w", "-Xptxas=-O0", "-o", "out"]

    def ask() -> bytes:
        with scratch_folder() as folder:
            log = _run([*flags, write(folder).name], folder)
        return _tidied(
            "\n".join(line for line in log.splitlines() if not _WRONG_CARD.search(line))
        ).encode()

    identity = HostCompiler((toolkit.find_nvcc() or "nvcc",)).identity
    return cached("sim", [text, *flags, identity, *toolkit.header_flags()], ask).decode()


def _run(arguments: Sequence[str], folder: Path) -> str:
    """Return what nvcc printed if it failed, and otherwise nothing."""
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
    return (log or f"nvcc ended with status {done.returncode}") if done.returncode else ""


def _tidied(log: str) -> str:
    """Spell places as the other compilers do, and leave out the names of temporary files."""
    log = re.sub(r"(?m)^(\d+ (catastrophic )?errors? detected.*)?\n", "", f"{log}\n")
    log = re.sub(r"(?m)^(.+?)\((\d+)\): (?=error|catastrophic|note)", r"\1:\2: ", log)
    return re.sub(r"ptxas \S+\.ptx, line \d+; ", "ptxas: ", log).strip()
