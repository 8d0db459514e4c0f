"""Find this machine's C++ compiler, build shared libraries with it, and load them."""

import ctypes
import functools
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from opkiln.core.cache import cache_dir, cached
from opkiln.core.errors import CompileError, MachineError, OpkilnError

HOW_TO_GET_ONE = (
    "install g++ or clang++, or run `pip install ziglang symbolic` (opkiln's `cc` extra)"
)

_NO_ROOM = (
    r"No space left on device|Disk quota exceeded|File size limit exceeded|File too large"
    r"|Cannot allocate memory|Killed signal terminated|[Cc]annot create temporary file"
    r"|Could not open output file|error while writing"
)
NO_TOOL = r"cannot execute .\w+.: (exec|posix_spawn)|cannot find .ld.|sh: .* not found"


def check_machine(log: str, faults: str = _NO_ROOM) -> None:
    """Raise if a compiler's log shows that the machine failed, and not the source."""
    if found := re.search(f"(?m)^\\S.*({faults}).*", log):
        raise MachineError(f"the compiler cannot work on this machine: {found[0]}")


@dataclass(frozen=True)
class HostCompiler:
    command: tuple[str, ...]

    @property
    def identity(self) -> str:
        """Changes when the compiler does. Asking it for its version would cost a process."""
        program = Path(self.command[0]).resolve()
        status = program.stat()
        return f"{program} {status.st_size} {status.st_mtime_ns} {self.command[1:]}"

    def run(self, arguments: Sequence[str], source: str = "") -> str:
        """Run the compiler with `source` on its standard input, and return what it printed."""
        try:
            done = subprocess.run(
                [*self.command, *arguments],
                input=source,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise OpkilnError(f"cannot run {self.command[0]}: {error}; {HOW_TO_GET_ONE}") from error
        if done.returncode != 0:
            check_machine(done.stdout, f"{_NO_ROOM}|{NO_TOOL}")
            raise CompileError(
                f"the C++ compiler {shlex.join(self.command)} failed with status "
                f"{done.returncode} (set CXX to use another):\n{done.stdout}"
            )
        return done.stdout


def find_compiler() -> HostCompiler:
    """Find the compiler that CXX names, else the system's, else the `ziglang` package's."""
    if chosen := os.environ.get("CXX", "").strip():
        try:
            name, *flags = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        except ValueError as error:
            raise OpkilnError(f"CXX={chosen!r} is not a command line: {error}") from None
        if program := shutil.which(name):
            return HostCompiler((program, *flags))
        raise OpkilnError(f"CXX={chosen!r} names no C++ compiler; unset it, or {HOW_TO_GET_ONE}")
    for name in ("g++", "clang++", "c++"):
        if program := shutil.which(name):
            return HostCompiler((program,))
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        return HostCompiler((str(Path(zig.origin).with_name("zig")), "cc"))
    raise OpkilnError(f"no C++ compiler found; {HOW_TO_GET_ONE}")


@functools.cache
def cpu_facts() -> dict[str, str]:
    """Read the first processor's entry in /proc/cpuinfo."""
    facts = {"model name": platform.machine()}
    if Path("/proc/cpuinfo").exists():
        with Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                if not line.strip():
                    break
                name, _, value = line.partition(":")
                facts[name.strip()] = value.strip()
    return facts


def build_library(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    """Compile C++ text to a shared library, through the disk cache, and load it."""
    compiler = find_compiler()

    def build() -> bytes:
        try:
            with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
                output = Path(folder, "kernel.so")
                shared = ["-shared", "-fPIC", "-o", str(output)]
                compiler.run(["-x", "c++", "-", *shared, *flags], source)
                return output.read_bytes()
        except OSError as error:
            raise OpkilnError(f"cannot build a library: {error}; check CXX and TMPDIR") from error

    # With -march=native the code depends on the processor, and a cache may be shared by several.
    processor = [cpu_facts().get(name, "") for name in ("model name", "flags", "Features")]
    return load_library(cached("host", [source, *flags, compiler.identity, *processor], build))


def load_library(image: bytes) -> ctypes.CDLL:
    """Load from a private copy, so that nothing done to the cache can hurt a running process."""
    problems = []
    for parent in (None, cache_dir()):  # the temporary folder may forbid execution
        try:
            with tempfile.NamedTemporaryFile(dir=parent, prefix="opkiln-", suffix=".so") as file:
                file.write(image)
                file.flush()
                return ctypes.CDLL(file.name)
        except OSError as error:
            problems.append(str(error))
    raise OpkilnError(f"cannot load a compiled kernel: {problems[0]}; check TMPDIR")
