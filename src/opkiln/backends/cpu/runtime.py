"""Build a C++ function into a library of its own, and call it through ctypes."""

import contextlib
import ctypes
import functools
import mmap
import platform
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from opkiln.backends.runtime import SHARED_HEADERS, Allocate, Run, quick_allocator
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import build_library, cpu_facts
from opkiln.core.packing import packer
from opkiln.core.plan import Fill, Launch, Source, Step
from opkiln.core.sources import joined
from opkiln.core.tensors import Shape
from opkiln.core.tuning import Hardware

INCLUDE_DIRS = (Path(__file__).with_name("include"), SHARED_HEADERS)
HUGE_PAGES_FROM = 16 * 2**20

# No flag here changes a value, other than by fusing a multiplication with an addition. Without
# -fno-trapping-math, GCC will not vectorise a loop that chooses between two floats.
_FLAGS = [
    *("-std=c++17", "-O3", "-g0", "-fno-exceptions", "-fno-rtti", "-fvisibility=hidden"),
    *("-fno-trapping-math", "-fno-math-errno", "-ffp-contract=fast"),
    *("-fwrapv", "-fno-strict-aliasing", "-Wno-psabi", "-Wno-unknown-pragmas"),
]
if platform.machine() == "x86_64":
    _FLAGS += ["-march=native", "-mprefer-vector-width=512"]

_huge_pages = True


class CpuRuntime:
    def __init__(self) -> None:
        self.target: Target = Hardware("cpu", name=cpu_facts()["model name"])

    def allocator(self, nbytes: int) -> Allocate:
        allocate = quick_allocator(torch.device("cpu"))
        if nbytes < HUGE_PAGES_FROM:
            return allocate

        def allocate_huge(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
            tensor = allocate(shape, strides, dtype)
            if _huge_pages:
                _advise_huge_pages(tensor.data_ptr(), nbytes)
            return tensor

        return allocate_huge

    def compile(self, step: Launch) -> object:
        return _load(step.source)

    def prepare(self, step: Step) -> Run:
        if isinstance(step, Fill):

            def fill(addresses: list[int], scalars: Sequence[Any]) -> None:
                ctypes.memset(addresses[step.slot], step.byte, step.nbytes)

            return fill
        pack, size = packer(step.arguments)
        function, expected = _load(step.source)
        if size != expected:
            raise OpkilnError(f"{step.source.entry} takes {expected} bytes, its plan gives {size}")
        most = step.most_threads
        threads = (lambda: min(most, torch.get_num_threads())) if most else torch.get_num_threads

        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            function(pack(addresses, scalars), threads())

        return run


@contextlib.contextmanager
def small_pages() -> Iterator[None]:
    """Allocate as PyTorch does, so that a benchmark can tell the kernel from the allocator."""
    global _huge_pages
    _huge_pages = False
    try:
        yield
    finally:
        _huge_pages = True


def _advise_huge_pages(address: int, nbytes: int) -> None:
    """Page faults are most of the cost of writing a large fresh tensor; huge pages need few."""
    skipped = -address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(nbytes - skipped)
    _libc().madvise(start, length, mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _load(source: Source) -> tuple[Callable[[bytes, int], None], int]:
    """Return the function's entry point, and the length of the arguments that it expects."""
    files = (*source.files, INCLUDE_DIRS[0] / "entry.h")
    text = f"#define OK_ENTRY {source.entry}\n{joined(files, INCLUDE_DIRS)}"
    library = build_library(text, _FLAGS)
    library.ok_run.restype = None
    return library.ok_run, library.ok_connect(_pool)


def _find_pool() -> "ctypes.Array[ctypes.c_void_p]":
    """Fill in parallel.h's `ThreadPool` from PyTorch's OpenMP runtime, or with zeros if none."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    try:
        library = ctypes.CDLL(torch._C.__file__)  # a look-up in it searches its dependencies
        found = [ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in names]
    except (OSError, AttributeError):
        found = []
    return (ctypes.c_void_p * len(names))(*found)


_pool = _find_pool()


def join_the_pool() -> None:
    _pool[0] = _find_pool()[0]


def leave_the_pool() -> None:
    """Run on the calling thread alone from now on."""
    _pool[0] = None
