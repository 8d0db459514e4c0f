"""`opkiln doctor`: try each backend and tool, and say how to get those that are missing."""

import platform
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

import torch

from opkiln.backends.bang.cncc import find_compilers
from opkiln.backends.cpu.runtime import find_thread_pool
from opkiln.backends.cuda import driver
from opkiln.backends.cuda.compiler import nvrtc_version
from opkiln.core import registry
from opkiln.core.cache import cache_dir
from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import find_compiler
from opkiln.core.samples import Samples
from opkiln.dispatch import native
from opkiln.dispatch.routes import run
from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.lines import find_symbolizer
from opkiln.workbench.support.machine import LIBRARIES, device_name, versions
from opkiln.workbench.support.selection import device_for
from opkiln.workbench.support.toolchains import why_no_mlu
from opkiln.workbench.verify import oracle
from opkiln.workbench.verify.accuracy import first_mismatch

_NEVER_ON_AN_MLU = "Nothing of opkiln's BANG C has ever run on MLU hardware"


@dataclass(frozen=True)
class Capability:
    name: str
    ok: bool
    detail: str


def diagnose() -> list[Capability]:
    known = versions()
    system = f"{platform.system()} {platform.machine()}"
    supported = "Linux is the supported system (WSL2 on Windows, a container on macOS)"
    items = [
        Capability("system", sys.platform == "linux", f"{system}; {supported}"),
        Capability(
            "python", True, f"{known['python']}, PyTorch {known['torch']}, opkiln {known['opkiln']}"
        ),
    ]
    probes: list[tuple[str, Callable[[], str]]] = [
        ("C++ compiler", lambda: find_compiler().run(["--version"]).partition("\n")[0]),
        ("cpu", lambda: _try_a_kernel(torch.device("cpu"))),
        ("cpu threads", _find_the_thread_pool),
        ("executor", _load_the_executor),
        ("NVRTC", nvrtc_version),
        ("cuda", _try_the_gpu),
        ("cuda simulator", _try_the_simulator),
        ("nvcc", _find_nvcc),
        ("triton", _try_triton),
        ("bang simulator", _try_the_bang_simulator),
        ("MLU", _find_an_mlu),
        ("cache", _try_the_cache),
    ]
    for name, probe in probes:
        try:
            items.append(Capability(name, True, probe()))
        except OpkilnError as error:
            items.append(Capability(name, False, str(error)))
    for package, name in LIBRARIES.items():
        absent = f"optional, a peer in `bench` on a GPU: pip install {package.replace('_', '-')}"
        items.append(Capability(name, known[package] is not None, known[package] or absent))
    return items


def _try_a_kernel(device: torch.device, backend: str | None = None) -> str:
    """Build, run and verify the first operator's last case."""
    op = next(op for op in registry.operators() if op.cases)
    assert op.cases is not None
    *_, case = op.cases(Samples.seeded(op.dtypes[0], device))
    got = run(op, case.arguments, backend, None)
    if problem := first_mismatch([got], oracle.expected_outputs(op, case.arguments)):
        raise OpkilnError(f"{op.base} ran and is wrong: {problem}")
    return f"{device_name(device)}; a kernel was built, run and verified"


def _find_the_thread_pool() -> str:
    if not all(find_thread_pool()):
        raise OpkilnError(
            "this PyTorch has no OpenMP runtime that opkiln can use, so CPU kernels run on one "
            "thread; install PyTorch's own Linux wheel"
        )
    return f"CPU kernels run on PyTorch's {torch.get_num_threads()} OpenMP threads"


def _load_the_executor() -> str:
    if reason := native.why_unavailable():
        raise OpkilnError(f"the Python executor serves, so each call costs more: {reason}")
    return "native; a call costs about what one of PyTorch's does"


def _try_the_gpu() -> str:
    if torch.version.cuda is None:
        raise OpkilnError("this PyTorch is built without CUDA; for a GPU, install a CUDA build")
    if not torch.cuda.is_available():
        raise OpkilnError(
            "PyTorch sees no GPU; it needs an NVIDIA card from sm_75, and a driver from R525"
        )
    tried = _try_a_kernel(torch.device("cuda", torch.cuda.current_device()))
    return f"{tried}, on a driver for CUDA {driver.check_version()}"


def _try_the_simulator() -> str:
    _try_a_kernel(torch.device("cpu"), "cuda")
    lines = "" if find_symbolizer() else "; install binutils to get source lines in findings"
    return f"an sm_80 device; a kernel was built, run and verified{lines}"


def _try_triton() -> str:
    device = device_for("triton", simulate=False)
    _try_a_kernel(device, "triton")
    where = "in its interpreter" if device.type == "cpu" else "on the GPU"
    return f"{versions()['triton']}; a kernel was run {where} and verified"


def _try_the_bang_simulator() -> str:
    _try_a_kernel(torch.device("cpu"), "bang")
    return f"mtp_592 and mtp_372; a kernel was built, run and verified. {_NEVER_ON_AN_MLU}"


def _find_an_mlu() -> str:
    if reason := why_no_mlu():
        stand_ins = [str(cncc.path) for cncc in find_compilers() if cncc.is_stand_in]
        aside = f" ({stand_ins[0]} is opkiln's stand-in, which simulates)" if stand_ins else ""
        raise OpkilnError(f"optional: {reason}{aside}")
    return f"cncc and a device are present. {_NEVER_ON_AN_MLU}"


def _find_nvcc() -> str:
    if nvcc := find_nvcc():
        return nvcc
    raise OpkilnError("optional: `run` needs it to use a GPU; it comes with the CUDA toolkit")


def _try_the_cache() -> str:
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        raise OpkilnError(
            f"cannot write to {cache_dir()} ({error.strerror}); set OPKILN_CACHE_DIR"
        ) from error
    return str(cache_dir())
