"""Compile a user's CUDA file with nvcc. This needs no GPU."""

from collections.abc import Sequence

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.host_compiler import HostCompiler
from opkiln.sim.cuda.nvcc import LANGUAGE, link_flags
from opkiln.sim.cuda.toolkit import arch_flag, find_nvcc
from opkiln.sim.staging import Program, stage, staged_text
from opkiln.sim.toolchain import scratch_folder


def build_library(program: Program, entries: str, arch: int) -> bytes:
    """Build a shared library of the program, followed by the C++ code in `entries`."""
    libraries = link_flags(staged_text(program))
    flags = ["-shared", "-Xcompiler=-fPIC", "-O2", "-lineinfo", *libraries]
    return _compile(program, entries, arch, flags).partition(b"\0")[2]


def assembler_report(program: Program, arch: int) -> str:
    """Return what ptxas says of each kernel's registers and spills."""
    return _compile(program, "", arch, ["-cubin", "-Xptxas=-v"]).partition(b"\0")[0].decode()


def _compile(program: Program, entries: str, arch: int, flags: Sequence[str]) -> bytes:
    """Return the compiler's log and its output, with a zero byte between them."""
    if not (found := find_nvcc()):
        raise OpkilnError(f"building {program.path} for a GPU needs nvcc, from the CUDA toolkit")
    nvcc = HostCompiler((found, arch_flag(arch), "-std=c++17", *LANGUAGE, *flags))

    def build() -> bytes:
        with scratch_folder() as folder:
            # No user's text goes on the command line, which nvcc hands to a shell.
            main, output = stage(program, folder), folder / "out"
            main.write_text(main.read_text("utf-8") + entries, "utf-8")
            try:
                log = nvcc.run([str(main), "-o", str(output)])
            except CompileError as error:
                raise CompileError(str(error).partition("\n")[2].strip()) from None
            return log.replace("\0", "").encode() + b"\0" + output.read_bytes()

    return cached("load", [staged_text(program), entries, nvcc.identity], build)
