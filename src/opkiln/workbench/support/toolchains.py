"""Find the vendors' compilers, and say why a program cannot run on real hardware."""

import ctypes

from opkiln.core.errors import OpkilnError
from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.staging import Program


def gpu_arch() -> int | None:
    """Ask the driver for the first GPU's compute capability, such as 90. None means no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceComputeCapability(*map(ctypes.byref, (major, minor)), 0):
        return None
    return 10 * major.value + minor.value


def why_no_gpu(wanted: int | None) -> str | None:
    """Say why there is no GPU of the wanted architecture, if any, or return None if there is."""
    if (arch := gpu_arch()) is None:
        return "there is no GPU"
    return None if wanted in (None, arch) else f"the GPU is sm_{arch} and not sm_{wanted}"


def why_no_mlu() -> str | None:
    """Say why BANG C cannot run on a real MLU here, or return None if it can."""
    # The backends import PyTorch, which a CUDA program should not wait for.
    from opkiln.backends.bang.cncc import real_compiler
    from opkiln.backends.bang.runtime import CnrtRuntime

    if not (cncc := real_compiler()):
        return "there is no cncc in NEUWARE_HOME or on the PATH"
    try:
        CnrtRuntime(cncc)
    except OpkilnError as error:
        return str(error)
    return None


def why_not_hardware(program: Program) -> str | None:
    """Say why this program would have to be simulated, or return None if it need not be."""
    if program.is_bang:
        return why_no_mlu()
    if obstacle := why_no_gpu(program.arch):
        return obstacle
    return None if find_nvcc() else "there is a GPU but no nvcc on the PATH"
