"""Build a C++ function into a library of its own, and bind calls to it."""

import contextlib
import ctypes
import functools
import mmap
import platform
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from opkiln.backends.runtime import SHARED_HEADERS, fill_record
from opkiln.core import torch_private
from opkiln.core.bound import Action, Allocate, BoundStep
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import build_library, cpu_facts
from opkiln.core.packing import lay_out
from opkiln.core.plan import Fill, Launch, Source, Step, constant
from opkiln.core.sources import joined
from opkiln.core.tensors import Shape
from opkiln.core.tuning import Hardware

INCLUDE_DIRS = (Path(__file__).with_name("include"), SHARED_HEADERS)
HUGE_PAGES_FROM = 16 * 2**20
_ANY_THREADS = 2**20

# No flag here changes a value, other than by fusing a multiplication with an addition. Without
# -fno-trapping-math, GCC will not vectorize a loop that chooses between two floats.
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
        return torch_private.empty_strided_cpu if nbytes < HUGE_PAGES_FROM else _allocate_huge

    def compile(self, step: Launch) -> object:
        return _load(step.source)

    def bind(self, step: Step) -> BoundStep:
        if isinstance(step, Fill):
            return fill_record(step).step(Action.HOST_FILL)
        arguments, (function, expected, fail) = lay_out(step.arguments), _load(step.source)
        if arguments.size != expected:
            raise OpkilnError(
                f"{step.source.entry} takes {expected} bytes, its plan gives {arguments.size}"
            )
        record = lay_out([constant("Q", function, step.most_threads or _ANY_THREADS)])
        record.add_layout(arguments)
        return record.step(Action.HOST_CALL, fail)


@contextlib.contextmanager
def small_pages() -> Iterator[None]:
    """Allocate as PyTorch does, so that a benchmark can tell the kernel from the allocator."""
    global _huge_pages
    _huge_pages = False
    try:
        yield
    finally:
        _huge_pages = True


def _allocate_huge(shape: Shape, strides: Shape, dtype: torch.dtype) -> torch.Tensor:
    """Page faults are most of the cost of writing a large fresh tensor; huge pages need few."""
    tensor = torch_private.empty_strided_cpu(shape, strides, dtype)
    if _huge_pages:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start = ctypes.c_void_p(tensor.data_ptr() + skipped)
        _libc().madvise(start, ctypes.c_size_t(tensor.nbytes - skipped), mmap.MADV_HUGEPAGE)
    return tensor


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _load(source: Source) -> tuple[int, int, Callable[[int], None]]:
    """Return the entry point's address, its arguments' length, and what raises its refusal."""
    files = (*source.files, INCLUDE_DIRS[0] / "entry.h")
    text = f"#define OK_ENTRY {source.entry}\n{joined(files, INCLUDE_DIRS)}"
    library = build_library(text, _FLAGS)
    library.ok_refusal.restype = ctypes.c_char_p

    def fail(status: int) -> None:
        raise OpkilnError(library.ok_refusal().decode())

    return ctypes.cast(library.ok_run, ctypes.c_void_p).value or 0, library.ok_connect(_pool), fail


def find_thread_pool() -> "ctypes.Array[ctypes.c_void_p]":
    """Fill in parallel.h's `ThreadPool` from PyTorch's OpenMP runtime, or with zeros if none."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    try:
        # A look-up in this library also searches the libraries that it depends on.
        library = ctypes.CDLL(torch_private.extension_file)
        found = [ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in names]
    except (OSError, AttributeError):
        found = []
    return (ctypes.c_void_p * len(names))(*found)


_pool = find_thread_pool()


def join_the_pool() -> None:
    _pool[0] = find_thread_pool()[0]


def leave_the_pool() -> None:
    """Run on the calling thread alone from now on."""
    _pool[0] = None
