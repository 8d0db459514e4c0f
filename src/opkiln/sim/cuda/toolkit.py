"""Find NVIDIA's headers, libraries and compiler: in pip's packages, or else in a CUDA toolkit."""

import functools
import os
import re
import shutil
import sys
from pathlib import Path

from opkiln.core.errors import OpkilnError

_RUNTIME_HEADER = "cuda_runtime_api.h"
_MAJOR = 13
# A program may include these headers without using them, so it is not refused if they are absent.
_PACKAGE_OF_HEADER = {
    r"cublas.*": "nvidia-cublas",
    r"curand.*": "nvidia-curand",
    r"cufft.*": "nvidia-cufft",
    r"cusparse.*": "nvidia-cusparse",
    r"cusolver.*": "nvidia-cusolver",
    r"cudnn.*": "nvidia-cudnn-cu13",
    r"nccl\.h": "nvidia-nccl-cu13",
    r"nvrtc\.h": "nvidia-cuda-nvrtc",
    r"nvtx3/.*": "nvidia-nvtx",
    r"(cub|thrust|cuda|nv)/.*": "nvidia-cuda-cccl",
}


def _homes() -> list[Path]:
    """List the folders that may hold a toolkit's bin/, include/ and lib/, with pip's first."""
    packages = [Path(entry, "nvidia") for entry in sys.path if entry]
    names = (f"cu{_MAJOR}", "cudnn", "nccl")
    return [folder / name for folder in packages for name in names] + _installed_homes()


def _installed_homes() -> list[Path]:
    given = (os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda")
    on_path = shutil.which("nvcc")
    return [
        *map(Path, filter(None, given)),
        *([Path(on_path).resolve().parents[1]] if on_path else []),
    ]


def find_nvcc() -> str | None:
    """Find nvcc on the PATH, in a toolkit, or in the package that the `nvcc` extra installs."""
    folders = [*os.get_exec_path(), *(f"{home}/bin" for home in _installed_homes() + _homes())]
    return shutil.which("nvcc", path=os.pathsep.join(folders))


def arch_flag(arch: int) -> str:
    """Return nvcc's flag for an architecture. Hopper's wgmma needs the target sm_90a."""
    return "-arch=sm_90a" if arch == 90 else f"-arch=sm_{arch}"


@functools.cache
def include_dirs() -> tuple[Path, ...]:
    """Return the folders of headers for the simulator's release of CUDA, and of its libraries."""
    found = [home / "include" for home in _homes() if (home / "include").is_dir()]
    usable = [each.resolve() for each in found if _major_of(each) in (_MAJOR, None)]
    # /usr/include, where some systems keep CUDA, must keep its place in the compiler's order.
    usable = [each for each in usable if not (each / "stdio.h").exists()]
    with_cccl = (each for folder in usable for each in (folder, folder / "cccl") if each.is_dir())
    return tuple(dict.fromkeys(with_cccl))


def _major_of(folder: Path) -> int | None:
    if not (folder / _RUNTIME_HEADER).is_file():
        return None
    version = re.search(rb"#define CUDART_VERSION +(\d+)", (folder / _RUNTIME_HEADER).read_bytes())
    return int(version[1]) // 1000 if version else 0


def find_header(name: str) -> Path | None:
    return next((f / name for f in include_dirs() if (f / name).is_file()), None)


def find_library(name: str) -> Path | None:
    """Find a shared library, such as libcurand, beside the headers."""
    folders = (each.parent / lib for each in include_dirs() for lib in ("lib", "lib64"))
    return next((path for folder in folders for path in sorted(folder.glob(f"{name}.so.*"))), None)


def header_flags() -> list[str]:
    """Return the compiler's flags for the headers. They change when a package is upgraded."""
    if not find_header(_RUNTIME_HEADER):
        raise OpkilnError(
            f"the CUDA simulator needs the headers of CUDA {_MAJOR}; "
            f"run `pip install 'nvidia-cuda-runtime=={_MAJOR}.*'`, or set CUDA_HOME"
        )
    marks = filter(None, map(find_header, (_RUNTIME_HEADER, "cub/version.cuh")))
    stamp = sum(path.stat().st_mtime_ns for path in marks)
    return [f"-DOKSIM_TOOLKIT={stamp}", *(f for d in include_dirs() for f in ("-isystem", str(d)))]


def missing_package(header: str) -> str | None:
    """Name the package that has this header of a CUDA library, if the header is not installed."""
    packages = (
        name for pattern, name in _PACKAGE_OF_HEADER.items() if re.fullmatch(pattern, header)
    )
    return None if find_header(header) else next(packages, None)
