"""Build CUDA C++ for the simulator: a whole program, a library of a user's file, or one kernel.

As under nvcc, a user's .cu file is compiled twice. The host's build runs at native speed. The
device's build has __CUDA_ARCH__, and is traced if it is to be checked.
"""

import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError
from opkiln.sim import toolchain
from opkiln.sim.cuda import instructions, libraries, linking, messages, nvcc, pytorch, toolkit
from opkiln.sim.cuda.cards import CARDS, DEFAULT_ARCH
from opkiln.sim.cuda.device import CudaDevice
from opkiln.sim.cuda.rewrite import Side, read_code, rewrite, spins_on_volatile, variables_in
from opkiln.sim.elf import ElfFile
from opkiln.sim.staging import Program, stage, staged_text

_OPERATORS = ("_Znwm", "_Znam", "_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm")  # new and delete
RUNTIME = toolchain.RuntimeLibrary(
    main=Path(__file__).with_name("native") / "runtime.cpp",
    include_dir=Path(__file__).resolve().with_name("include"),
    wrapped=(
        "printf",
        "__assert_fail",
        "malloc",
        "free",
        "clock",
        "__cxa_thread_atexit",
        *_OPERATORS,
    ),
    vendor_flags=toolkit.header_flags,
)
DEVICE = CudaDevice(RUNTIME)

# The simulator keeps the contents of these headers in another one, which is included instead.
_SAME_AS = {
    r"(device|math|device_atomic|device_double)_functions\.h|sm_\d+_\w+\.h|crt/.*"
    r"|device_launch_parameters\.h|host_defines\.h": "cuda_runtime.h",
}
_SMALL_TORCH = r"torch/\w+\.h|(ATen|c10|pybind11)/.*"
_OLD_PROPERTIES = re.compile(
    r"(\.|->)\s*(clockRate|memoryClockRate|deviceOverlap|computeMode|kernelExecTimeoutEnabled)\b"
)
_NEEDS_CPP20 = re.compile(r"(?i)c\+\+ ?2[0a]|-fconcepts")
# PyTorch's headers take long to optimise, and an extension's host code does little.
_PYTORCH_HOST = ["-O0"]
_SECTIONS = ("-c", "-ffunction-sections", "-fdata-sections")
# The checker warns of the casts and shifts that arithmetic.py could not give a GPU's result.
_UNDEFINED = "-fsanitize=float-cast-overflow,shift-exponent"


class _Object(NamedTuple):
    content: bytes
    variables: frozenset[str] = frozenset()


def build_program(program: Program, checked: bool, entries: str | None = None) -> bytes:
    """Build a program or, with `entries` (C++ code to append to its first file), a library."""
    asks = nvcc.why_not_asked(program) is None
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        pool.submit(RUNTIME.image)
        files = [each for each in program.units() if asks and _is_cuda(each)]
        refusals = [pool.submit(nvcc.refusal, each, _unless_missing) for each in files]
        image, log = b"", ""
        for standard in ("-std=c++17", "-std=c++20"):
            try:
                image = _build(program.units(), checked, entries, standard, pool)
            except CompileError as error:
                if _NEEDS_CPP20.search(log := str(error)):
                    continue
            break
        if refusal := next(filter(None, (each.result() for each in refusals)), None):
            raise CompileError(messages.refused_by_nvcc(refusal, program))
    if not image:
        raise CompileError(messages.explained(log, program, asks))
    return image


def build_units(units: Sequence[Program], checked: bool) -> bytes:
    """Build a library of files that each have their own flags, in C++20."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            return _build(units, checked, "", "-std=c++20", pool)
        except CompileError as error:
            raise CompileError(messages.explained(str(error), units[-1], False)) from None


def _build(
    units: Sequence[Program],
    checked: bool,
    entries: str | None,
    standard: str,
    pool: ThreadPoolExecutor,
) -> bytes:
    program, text = units[0], "".join(map(staged_text, units))
    openmp = ["-fopenmp"] * bool(re.search(r"\bomp\.h\b", text) and not toolchain.is_clang())
    flags = [standard, *openmp, *["-DOKSIM_OLD_PROPERTIES"] * bool(_OLD_PROPERTIES.search(text))]
    sides = (Side.CHECKED if checked else Side.UNCHECKED, Side.HOST)
    jobs = [
        [pool.submit(_cuda_object, unit, side, flags, "" if i else entries or "") for side in sides]
        if _is_cuda(unit)
        else [pool.submit(_plain_object, unit, flags)]
        for i, unit in enumerate(units)
    ]
    built = [[job.result() for job in unit] for unit in jobs]
    kind: toolchain.Product = "program" if entries is None else "library"

    def link() -> bytes:
        pairs = (unit for unit in built if len(unit) == 2)
        objects = linking.joined(
            [linking.Unit(h.content, d.content, d.variables) for d, h in pairs]
        )
        objects += [ElfFile(unit[0].content) for unit in built if len(unit) == 1]
        more, more_flags = libraries.supply(objects, RUNTIME)
        files = {f"{i}.o": each for i, each in enumerate([*(o.to_bytes() for o in objects), *more])}
        more_flags += ["-Wl,--gc-sections", *openmp, *libraries.linker_flags(program.libraries)]
        more_flags += pytorch.libraries() * program.has_pytorch
        return toolchain.link(files, RUNTIME, kind, more_flags=more_flags)

    digests = [toolchain.digest(each.content) for unit in built for each in unit]
    return cached(
        "sim",
        [kind, *digests, *program.libraries, libraries.digest(), *toolchain.identity(RUNTIME)],
        link,
    )


def _is_cuda(unit: Program) -> bool:
    is_plain = unit.path.suffix.lower() in (".c", ".cc", ".cpp", ".cxx")
    return not is_plain or bool(unit.flags and not unit.is_extension)


def _cuda_object(unit: Program, side: Side, flags: Sequence[str], entries: str) -> _Object:
    text = preprocessed(unit, entries, side, flags)
    counted = unit.is_counted and side == Side.CHECKED

    def build() -> bytes:
        code = read_code(text)
        variables = " ".join(sorted(variables_in(code))).encode()
        # A thread must yield at a volatile access, so such code is traced even if unchecked.
        traced = side == Side.CHECKED or (side == Side.UNCHECKED and spins_on_volatile(code))
        own = ["-fno-optimize-sibling-calls"] * (side == Side.HOST)
        if traced:
            own += [_UNDEFINED, *["-fno-sanitize-trap=all"] * toolchain.is_clang()]
        # CUB gives names a second meaning inside classes, which nvcc allows.
        own += ["-fpermissive"] * ("/cub/" in text and not toolchain.is_clang())
        own += _PYTORCH_HOST * (unit.is_extension and side == Side.HOST)
        own += ["-fvisibility-inlines-hidden"] * unit.has_pytorch
        rewritten = rewrite(code, side, unit.arch or DEFAULT_ARCH, is_users=True)
        return variables + b"\n" + _compile(rewritten, traced, counted, [*_SECTIONS, *flags, *own])

    key = [text, side.name, str(counted), *flags, *toolchain.identity(RUNTIME)]
    variables, _, content = cached("sim", key, build).partition(b"\n")
    return _Object(content, frozenset(variables.decode().split()))


def _compile(text: str, traced: bool, counted: bool, flags: list[str]) -> bytes:
    if counted:
        return instructions.compile_counted(text, [flag for flag in flags if flag != "-c"])
    return toolchain.compile_unit(text, traced, flags)


def _plain_object(unit: Program, flags: Sequence[str]) -> _Object:
    def build() -> bytes:
        with toolchain.scratch_folder() as folder:
            source = stage(unit, folder, _substitute_for(unit))
            source = source.rename(source.with_suffix(unit.path.suffix.lower()))
            own = [*_SECTIONS, "-O2", *_shared_flags(unit), "-include", "crt/host_defines.h"]
            own += _PYTORCH_HOST * unit.is_extension + ["-fvisibility=default"] * unit.has_pytorch
            return toolchain.compile_file(source, RUNTIME, [*own, *flags])

    key = [staged_text(unit), *flags, *unit.flags, *pytorch.identity() * unit.has_pytorch]
    return _Object(cached("sim", [*key, *toolchain.identity(RUNTIME)], build))


def _shared_flags(unit: Program) -> list[str]:
    return [
        *unit.include_flags(),
        *["-isystem", str(RUNTIME.include_dir / "pytorch"), *pytorch.header_flags()]
        * unit.has_pytorch,
        "-D__OPKILN_SIMULATOR__",
        *["-DNDEBUG"] * ("NDEBUG" in unit.defines),
    ]


def _macros(arch: int, side: Side, has_host_code: bool) -> list[str]:
    """Return what nvcc defines, and the card's limits."""
    names = [
        "__CUDACC__",
        f"__CUDA_ARCH_LIST__={arch}0",
        f"OKSIM_HAS_HOST_CODE={int(has_host_code)}",
    ]
    if side != Side.HOST:
        names.append(f"__CUDA_ARCH__={arch}0")
    if side != Side.HOST and arch == 90:
        names += [
            "__CUDA_ARCH_FEAT_SM90_ALL",
            "__CUDA_ARCH_SPECIFIC__=900",
            "__CUDA_ARCH_FAMILY_SPECIFIC__=900",
        ]
    return [*(f"-D{name}" for name in names), CARDS[arch].macro()]


def preprocessed(
    program: Program, entries: str = "", side: Side = Side.CHECKED, flags: Sequence[str] = ()
) -> str:
    with toolchain.scratch_folder() as folder:
        main = stage(program, folder, _substitute_for(program))
        main.write_text(main.read_text("utf-8") + entries, "utf-8")
        own = ["-D__NVCC__", "-D__CUDACC_EXTENDED_LAMBDA__", "-D__CUDACC_RELAXED_CONSTEXPR__"]
        own += [
            *_macros(program.arch or DEFAULT_ARCH, side, True),
            "-include",
            "opkiln_sim/before_cu.h",
        ]
        return toolchain.preprocess(main, RUNTIME, [*own, *_shared_flags(program), *flags])


def promotions_to_double(program: Program) -> list[tuple[str, int]]:
    """Return the file and line of each implicit promotion from float to double."""
    text = rewrite(read_code(preprocessed(program)), Side.UNCHECKED, program.arch or DEFAULT_ARCH)
    return toolchain.warnings(text, "double-promotion")


def build_kernel(text: str, entry: str, checked: bool, arch: int, counted: bool = False) -> bytes:
    """Build a library that launches the kernel `entry`. `text` has its own headers expanded."""
    side = Side.CHECKED if checked else Side.UNCHECKED

    def build() -> bytes:
        with toolchain.scratch_folder() as folder:
            # The simulator stands in for NVRTC here, so kernels take their branches for it.
            source = f"#define __CUDACC_RTC__ 1\n{text}\nOKSIM_ENTRY({entry})\n"
            (folder / "kernel.cu").write_text(source, "utf-8")
            flags = [*_macros(arch, side, False), "-nostdinc++", "-include", "opkiln_sim/packed.h"]
            code = read_code(toolchain.preprocess(folder / "kernel.cu", RUNTIME, flags))
        traced = checked or spins_on_volatile(code)
        unit = _compile(rewrite(code, side, arch), traced, counted, ["-c"])
        return toolchain.link({"unit.o": unit}, RUNTIME, "library")

    key = [text, entry, side.name, str(arch), str(counted), *toolchain.identity(RUNTIME)]
    return cached("sim", key, build)


def _unless_missing(header: str) -> str | None:
    return "" if toolkit.missing_package(header) else None


def _substitute_for(unit: Program) -> Callable[[str], str | None]:
    table = _SAME_AS | ({} if unit.has_pytorch else {_SMALL_TORCH: "opkiln_sim/small_torch.h"})

    def substitute(header: str) -> str | None:
        for pattern, same in table.items():
            if re.fullmatch(pattern, header):
                return f"#include <{same}>"
        return _unless_missing(header)

    return substitute
