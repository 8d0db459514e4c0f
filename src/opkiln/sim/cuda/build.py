"""Build CUDA C++ for the simulator: a whole program, or one kernel as a library."""

import re
from pathlib import Path

from opkiln.core.cache import cached
from opkiln.core.errors import CompileError
from opkiln.sim import toolchain
from opkiln.sim.cuda.cards import CARDS, DEFAULT_ARCH
from opkiln.sim.cuda.device import CudaDevice
from opkiln.sim.cuda.ptx.lower import KEYWORDS
from opkiln.sim.cuda.rewrite import rewrite
from opkiln.sim.staging import Program, stage
from opkiln.sim.tokens import Code

_OPERATORS = ("_Znwm", "_Znam", "_ZdlPv", "_ZdaPv", "_ZdlPvm", "_ZdaPvm")  # new and delete
RUNTIME = toolchain.RuntimeLibrary(
    main=Path(__file__).with_name("native") / "runtime.cpp",
    include_dir=Path(__file__).resolve().with_name("include"),
    wrapped=("printf", "__assert_fail", "malloc", "free", *_OPERATORS),
)
DEVICE = CudaDevice(RUNTIME)

# The simulator keeps the contents of these headers in another one, which is included instead.
_SAME_AS = {
    r"cuda(_runtime_api|_profiler_api|_device_runtime_api)?\.h|(vector|builtin|driver)_types\.h"
    r"|(device|vector|math|device_atomic)_functions\.h"
    r"|device_launch_parameters\.h": "cuda_runtime.h",
    r"torch/\w+\.h|(ATen|c10|pybind11)/.*": "torch/extension.h",
    r"cooperative_groups/(reduce|scan)\.h": "cooperative_groups.h",
}
_LIBRARIES = {
    r"cub/.*": "CUB",
    r"thrust/.*": "Thrust",
    r"cublas.*": "cuBLAS",
    r"cudnn.*": "cuDNN",
    r"cufft.*": "cuFFT",
    r"curand.*": "cuRAND",
    r"cusparse.*": "cuSPARSE",
    r"cusolver.*": "cuSOLVER",
    r"(cutlass|cute)/.*": "CUTLASS",
    r"cuda/.*": "libcu++",
    r"nccl\.h|nvtx3/.*|nvToolsExt\.h|nvrtc\.h|cuComplex\.h|cuda_(?!(fp16|bf16|runtime)\.h)\w+\.h"
    r"|cooperative_groups/.*": "this part of CUDA",
}
_MISSING_NAME = re.compile(
    r"(?:undeclared identifier|unknown type name) .((?:__|cu)\w+)"
    r"|[\u2018']((?:__|cu)\w+)[\u2019'] (?:was not declared|does not name a type)"
)


def build_program(program: Program, checked: bool, entries: str | None = None) -> bytes:
    """Build a program or, with `entries` (C++ code to append to the file), a library."""
    text, library = preprocessed(program, entries or ""), entries is not None
    key = [text, str(checked), str(library), *toolchain.identity(RUNTIME)]
    try:
        return cached(
            "sim", key, lambda: _build(text, checked, library, program.arch or DEFAULT_ARCH)
        )
    except CompileError as error:
        raise CompileError(_explained(str(error), program)) from None


def preprocessed(program: Program, entries: str = "") -> str:
    with toolchain.scratch_folder() as folder:
        main = stage(program, folder, _substitute)
        main.write_text(main.read_text("utf-8") + entries, "utf-8")
        flags = ["-include", "cuda_runtime.h", "-include", "assert.h", *program.include_flags()]
        flags += CARDS[program.arch or DEFAULT_ARCH].macros()
        if "NDEBUG" in program.defines:
            flags.append("-DNDEBUG")
        return toolchain.preprocess(main, RUNTIME, flags)


def promotions_to_double(program: Program) -> list[tuple[str, int]]:
    """Return the file and line of each implicit promotion from float to double."""
    return toolchain.warnings(rewrite(Code(preprocessed(program)), False), "double-promotion")


def build_kernel(text: str, entry: str, checked: bool, arch: int) -> bytes:
    """Build a library that launches the kernel `entry`. `text` has its own headers expanded."""

    def build() -> bytes:
        with toolchain.scratch_folder() as folder:
            # The simulator stands in for NVRTC here, so kernels take their branches for it.
            source = f"#define __CUDACC_RTC__ 1\n{text}\nOKSIM_ENTRY({entry})\n"
            (folder / "kernel.cu").write_text(source, "utf-8")
            flags = [
                *CARDS[arch].macros(),
                "-nostdinc++",
                "-include",
                "opkiln_sim/device.h",
                "-include",
                "opkiln_sim/packed.h",
            ]
            preprocessed = toolchain.preprocess(folder / "kernel.cu", RUNTIME, flags)
        return _build(preprocessed, checked, True, arch)

    return cached(
        "sim", [text, entry, str(checked), str(arch), *toolchain.identity(RUNTIME)], build
    )


def _build(preprocessed: str, checked: bool, library: bool, arch: int) -> bytes:
    code = Code(preprocessed)
    # A thread must yield at a volatile access, so such code is traced even when it is not checked.
    traced = checked or "__ldcv" in code.words
    traced = traced or any(code[at - 1] not in KEYWORDS for at in code.find("volatile"))
    return toolchain.build(rewrite(code, checked, arch), RUNTIME, traced=traced, library=library)


def _substitute(header: str) -> str | None:
    for pattern, same in _SAME_AS.items():
        if re.fullmatch(pattern, header):
            return f"#include <{same}>"
    for pattern, library in _LIBRARIES.items():
        if re.fullmatch(pattern, header):
            return f"#error the simulator does not provide {library} ({header})"
    return None


def _explained(log: str, program: Program) -> str:
    if re.search(r"undefined (reference to .|symbol: )main\b", log):
        return f"{program.path}: error: there is no main(), so there is nothing to run"
    if names := sorted({first or second for first, second in _MISSING_NAME.findall(log)}):
        return (
            f"{log}\nnote: nothing defines {', '.join(names)}. If it is a helper, define it or "
            "include its header; if CUDA has it, the simulator does not provide it"
        )
    return log
