"""CUDA C++ to a cubin, with NVRTC. This needs no GPU."""

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from opkiln.backends.runtime import SHARED_HEADERS
from opkiln.core.cache import cached
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.plan import Source
from opkiln.core.sources import joined

INCLUDE_DIRS = (Path(__file__).with_name("include"), SHARED_HEADERS)
OPTIONS = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--generate-line-info",
    "--ptxas-options=--verbose",
)
HOW_TO_GET_NVRTC = "install a CUDA build of PyTorch, or opkiln's `cuda` extra"


@dataclass(frozen=True)
class Binary:
    symbol: str
    report: str  # the assembler's account of registers, shared memory and spills
    cubin: bytes


def text_of(source: Source) -> str:
    return joined(source.files, INCLUDE_DIRS) + "using namespace ok;\n"


def compile_kernel(source: Source, arch: int) -> Binary:
    text = text_of(source)
    key = [text, source.entry, str(arch), *OPTIONS, nvrtc_version()]
    entry = cached("cuda", key, lambda: _build(text, source.entry, [_arch_option(arch), *OPTIONS]))
    symbol, report, cubin = entry.split(b"\0", 2)
    return Binary(symbol.decode(), report.decode(errors="replace"), cubin)


@functools.cache
def nvrtc_version() -> str:
    major, minor = _loaded_version() or _nvrtc().nvrtcVersion()[1:]
    if torch.version.cuda and not torch.version.cuda.startswith(f"{major}."):
        raise OpkilnError(
            f"NVRTC is {major}.{minor} but PyTorch was built for CUDA {torch.version.cuda}; "
            f"install the matching cuda-bindings ({torch.version.cuda.split('.')[0]}.*)"
        )
    return f"{major}.{minor}"


def _loaded_version() -> tuple[int, int] | None:
    """Ask the NVRTC that PyTorch has loaded, so that a cache hit never imports its bindings."""
    name = f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}"
    major, minor = ctypes.c_int(), ctypes.c_int()
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD).nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    except OSError:
        return None
    return major.value, minor.value


@functools.cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the library itself loads on the first call
    except Exception as error:
        raise OpkilnError(f"NVRTC is not available ({error}); {HOW_TO_GET_NVRTC}") from error
    return nvrtc


def _arch_option(arch: int) -> str:
    """A card that is newer than NVRTC runs the code of an earlier one of its generation."""
    known = _nvrtc().nvrtcGetSupportedArchs()[1]
    if not (fitting := [each for each in known if each // 10 == arch // 10 and each <= arch]):
        raise OpkilnError(
            f"NVRTC {nvrtc_version()} cannot compile for sm_{arch}; install a newer PyTorch"
        )
    # The "a" unlocks Hopper's own instructions; such a cubin runs on no other card.
    return f"--gpu-architecture=sm_{max(fitting)}{'a' * (arch == 90)}"


def _build(text: str, entry: str, options: list[str]) -> bytes:
    nvrtc = _nvrtc()
    expression = f"ok::{entry}".encode()
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    try:
        nvrtc.nvrtcAddNameExpression(program, expression)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        log = log.replace(b"\0", b"")
        if status:
            raise CompileError(f"NVRTC cannot compile {entry}:\n{log.decode(errors='replace')}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return b"\0".join([nvrtc.nvrtcGetLoweredName(program, expression)[1], log, cubin])
    finally:
        nvrtc.nvrtcDestroyProgram(program)
