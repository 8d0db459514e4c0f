"""Triton's driver for the simulated GPU.

Everything above the driver is Triton's own: specialisation, `triton.compile`, the limits of the
card, `heuristics` and `autotune`. Only the launch is replaced, by the interpreter.
"""

import functools
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from opkiln.backends.triton.workers import triton_version
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.process.worker import off_the_clock
from opkiln.workbench.user_code.gpu.cuda_api import TIMES
from opkiln.workbench.user_code.gpu.state import SimulatedGpu
from opkiln.workbench.user_code.gpu.triton.launch import launch


class _Utilities:
    def __init__(self, gpu: SimulatedGpu) -> None:
        self._card = gpu.card

    def get_device_properties(self, _: int) -> dict[str, int]:
        return {
            "max_shared_mem": self._card.most_shared_kib << 10,
            "max_num_regs": 65536,
            "multiprocessor_count": self._card.processors,
            "warpSize": 32,
            "sm_clock_rate": self._card.clock_mhz * 1000,
            "mem_clock_rate": self._card.memory_clock_mhz * 1000,
            "mem_bus_width": self._card.memory_bus_bits,
        }

    def load_binary(self, name: str, cubin: bytes, *_: int) -> tuple[Any, ...]:
        """Return a module, a function, its registers, its spills and its most threads."""
        with scratch_folder() as folder:
            (folder / "cubin").write_bytes(cubin)
            command = [
                triton.knobs.nvidia.cuobjdump.path,
                "--dump-resource-usage",
                folder / "cubin",
            ]
            usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        registers, stack = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
        return name, name, registers, stack // 4, 1024

    def unload_module(self, _: str) -> None:
        pass


class _Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self, gpu: SimulatedGpu) -> None:
        self._gpu, self.utils = gpu, _Utilities(gpu)
        self.get_device_capability = torch.cuda.get_device_capability
        self.get_current_device = torch.cuda.current_device
        self.set_current_device = torch.cuda.set_device
        self.get_current_stream = lambda _: 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._gpu.card.arch, 32)

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        # Between the grid and the kernel's arguments come a stream, the function, and four hooks.
        return lambda *given: launch(self._gpu, source, metadata, given[:3], given[9:])

    def get_benchmarker(self) -> Callable[..., list[float]]:
        """The autotuner runs each configuration once. All tie, so the first that fits is kept."""
        return lambda function, quantiles: (function(), [1.0] * len(quantiles))[1]


def _time_once(
    gpu: SimulatedGpu,
    fn: Callable[[], Any],
    warmup: float = 0,
    rep: float = 0,
    grad_to_none: Sequence[torch.Tensor] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Stand for `do_bench`, with one call in the place of hundreds."""
    gpu.note(TIMES)
    for x in grad_to_none or ():
        x.grad = None
    start = time.perf_counter()
    fn()
    milliseconds = (time.perf_counter() - start) * 1e3
    if quantiles and len(quantiles) > 1:
        return [milliseconds] * len(quantiles)
    return [milliseconds] if return_mode == "all" and not quantiles else milliseconds


def install(gpu: SimulatedGpu) -> None:
    triton_version()  # It raises if this Triton is too old.
    triton.runtime.driver.set_active(_Driver(gpu))
    triton.testing.do_bench = functools.partial(_time_once, gpu)
    triton.testing.do_bench_cudagraph = lambda fn, *a, **k: _time_once(gpu, fn, 0, *a, **k)
    # A winner that was never timed must not be saved where a real GPU's run would find it.
    triton.runtime.Autotuner.check_disk_cache = lambda self, key, configs, bench: bench()
    triton.compiler.compile = off_the_clock()(triton.compiler.compile)
