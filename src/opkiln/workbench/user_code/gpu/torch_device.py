"""Build and load native/, which makes the simulator PyTorch's CUDA device, and listen to it."""

import ctypes
import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opkiln.core import torch_private
from opkiln.core.cache import cached
from opkiln.core.errors import OpkilnError
from opkiln.core.host_compiler import find_compiler
from opkiln.sim import toolchain
from opkiln.sim.cuda import pytorch
from opkiln.sim.cuda.build import DEVICE, RUNTIME
from opkiln.sim.report import KernelFault, Report, read_report
from opkiln.workbench.process.supervisor import most_memory
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.support.tensors import tensors_in
from opkiln.workbench.user_code.gpu.state import SimulatedGpu
from opkiln.workbench.verify.accuracy import same_bits

_NATIVE = Path(__file__).with_name("native")
_Listener = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_char_p] * 3)
images: dict[str, bytes] = {}  # of the libraries whose files are gone, by the path that they had
_kept: list[object] = []  # The runtime holds pointers into these.


@functools.cache
def library() -> ctypes.CDLL:
    with off_the_clock():
        native = DEVICE.load(_image())
    native.opkiln_allocated_bytes.restype = native.opkiln_peak_bytes.restype = ctypes.c_int64
    return native


def install(gpu: SimulatedGpu) -> None:
    native = library()
    error = ctypes.create_string_buffer(1 << 16)

    def listen(kernel: bytes, module: bytes, report: bytes) -> int | None:
        try:
            _hear(gpu, kernel.decode(), os.fsdecode(module), report.decode(errors="replace"))
        except KernelFault as fault:
            error.value = str(fault).encode(errors="replace")[: len(error) - 1]
            return ctypes.addressof(error)
        return None

    generator, listener = torch.Generator(), _Listener(listen)
    generator.manual_seed(torch.initial_seed())
    _kept.append(listener)
    seed, capacity = ctypes.c_uint64(gpu.seed), ctypes.c_size_t(most_memory())
    runtime().oksim_listen(listener, gpu.check, seed, capacity)
    native.opkiln_install(ctypes.c_void_p(torch_private.generator_address.__get__(generator)))
    torch.cuda.default_generators = (generator,)  # type: ignore[assignment]
    torch_private.replace("cuda_is_initialized", True)


@functools.cache
def runtime() -> ctypes.CDLL:
    """Return the simulator's runtime. sim/cuda/native/framework.h has what is used of it."""
    native, size = DEVICE.native, ctypes.c_size_t
    native.oksim_set_written.argtypes = (size, size)
    native.oksim_allocation_near.argtypes = (size, ctypes.c_void_p)
    native.oksim_allocation_near.restype = ctypes.c_bool
    return native


def _image() -> bytes:
    if Path(find_compiler().command[0]).name == "zig":
        raise OpkilnError(
            "the simulated GPU must use PyTorch's C++ library, and zig has another; install g++"
        )

    def build() -> bytes:
        flags = [*pytorch.header_flags(), "-std=c++20", "-g0"]
        code = toolchain.compile_file(_NATIVE / "install.cpp", RUNTIME, flags)
        return toolchain.link(
            {"device.o": code}, RUNTIME, "library", more_flags=pytorch.libraries()
        )

    sources = [path.read_text("utf-8") for path in sorted(_NATIVE.iterdir())]
    return cached("sim", [*sources, *pytorch.identity(), RUNTIME.name], build)


def _hear(gpu: SimulatedGpu, kernel: str, module: str, text: str) -> None:
    if kernel:
        gpu.launches[kernel] += 1
    for row in text.splitlines():
        if json.loads(row).get("record") == "sample":
            gpu.note(
                f"a long launch of {kernel} was checked only in its first blocks, its last, and a "
                "sample that --seed picks"
            )
    if '"severity"' in text:
        gpu.found(_report(module, text).findings)


@functools.lru_cache(256)
def _report(module: str, text: str) -> Report:
    """Looking up lines starts a process, and a loop may give the same warning on every turn."""
    on_disk = Path(module)
    image = images.get(module) or (on_disk.read_bytes() if on_disk.is_file() else b"")
    return read_report(text, image)


def for_host_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a function of CUDA tensors take and give CPU ones. Strides and gradients carry over."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        pairs = {id(x): (x, _on_device(x)) for x in tensors_in([arguments, keywords])}
        to_device = functools.partial(
            torch_private.tree_map_only, torch.Tensor, lambda x: pairs[id(x)][1]
        )
        result = function(*to_device(arguments), **to_device(keywords))
        for host, device in pairs.values():
            if not same_bits(after := device.detach().cpu(), host.detach()):
                with torch.set_grad_enabled(torch.is_grad_enabled() and not host.requires_grad):
                    host.copy_(after)
        given = {id(device): host for host, device in pairs.values()}
        return torch_private.tree_map_only(
            torch.Tensor, lambda x: given[id(x)] if id(x) in given else x.cpu(), result
        )

    return call


def _on_device(x: torch.Tensor) -> torch.Tensor:
    if x.is_contiguous() or 0 in x.stride():
        return x.cuda()
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda").copy_(x)
