"""Make `torch.cuda` answer for the simulated GPU."""

import functools
import time
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from opkiln.core import torch_private
from opkiln.core.errors import OpkilnError
from opkiln.workbench.process.supervisor import most_memory
from opkiln.workbench.user_code.gpu import torch_device
from opkiln.workbench.user_code.gpu.state import SimulatedGpu

TIMES = "times are those of the simulation, and say nothing about a GPU"


class Stream(torch.Stream):
    """All streams are the same one to a kernel, since work runs when it is issued."""

    cuda_stream, priority = 0, 0

    def __new__(cls, device: Any = None, priority: int = 0, **identity: Any) -> "Stream":
        return super().__new__(
            cls, **(identity or {"device": torch.device("cuda", _index(device))})
        )

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or torch.cuda.Event()
        event.record(self)
        return event


def _same_stream(stream: torch.Stream) -> Stream:
    names = ("stream_id", "device_index", "device_type")
    return Stream(**{name: getattr(stream, name) for name in names})


class Event:
    gpu: SimulatedGpu

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timed = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        self.gpu.note(TIMES)
        return (end_event._seconds - self._seconds) * 1e3


def _index(device: Any = None) -> int:
    """Return the index of the one device, and refuse any other."""
    if device is not None and not isinstance(device, int):
        if (device := torch.device(device)).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    if device is not None and device > 0:
        raise RuntimeError(
            f"CUDA error: invalid device ordinal: there is no cuda:{device}, "
            "since one GPU is simulated"
        )
    return 0


def _properties(gpu: SimulatedGpu) -> types.SimpleNamespace:
    card = gpu.card
    return types.SimpleNamespace(
        name=f"opkiln simulator (sm_{card.arch})",
        major=card.arch // 10,
        minor=card.arch % 10,
        total_memory=most_memory(),
        multi_processor_count=card.processors,
        max_threads_per_multi_processor=card.threads_per_processor,
        max_threads_per_block=1024,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=card.most_shared_kib << 10,
        shared_memory_per_multiprocessor=card.shared_kib_per_processor << 10,
        L2_cache_size=card.l2_mib << 20,
        clock_rate=card.clock_mhz * 1000,
        memory_clock_rate=card.memory_clock_mhz * 1000,
        memory_bus_width=card.memory_bus_bits,
        warp_size=32,
        gcnArchName=f"opkiln simulator (sm_{card.arch})",
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _refuse_graphs(*_: Any, **__: Any) -> None:
    raise OpkilnError("the simulated GPU does not capture PyTorch's CUDA graphs")


def _without_inductor(gpu: SimulatedGpu, compile_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile_model)
    def compile_eagerly(*arguments: Any, **options: Any) -> Any:
        if options.get("backend", "inductor") == "inductor":
            gpu.note("torch.compile traces as usual, but runs PyTorch's kernels and not Inductor's")
            options |= {"backend": "aot_eager", "mode": None, "options": None}
        return compile_model(*arguments, **options)

    return compile_eagerly


def _profile_only_the_host(gpu: SimulatedGpu) -> None:
    profile: Any = torch.autograd.profiler.profile
    start = profile.__init__

    @functools.wraps(start)
    def on_host(self: Any, *arguments: Any, **options: Any) -> None:
        if options.pop("use_cuda", False) or options.get("use_device") == "cuda":
            gpu.note("the profiler sees only the host")
            options |= {"use_device": None, "use_cpu": True}
        start(self, *arguments, **options)

    profile.__init__ = on_host


def _allocate_storages() -> None:
    """A bare storage, as `torch.load` and `deepcopy` make, would come from the real allocator."""
    storage: Any = torch.UntypedStorage
    new = storage.__new__

    def allocate(cls: Any, *size: Any, **options: Any) -> Any:
        if options.get("device") is None or torch.device(options["device"]).type != "cuda":
            return new(cls, *size, **options)
        return torch.empty(size or 0, dtype=torch.uint8, **options).untyped_storage()

    storage.__new__ = staticmethod(allocate)


def install(gpu: SimulatedGpu) -> None:
    properties, native = _properties(gpu), torch_device.library()
    current_stream = torch.accelerator.current_stream

    def nothing(*_: Any, **__: Any) -> None:
        pass

    def of_device(answer: Callable[[], Any]) -> Callable[..., Any]:
        return lambda device=None: (_index(device), answer())[1]

    def memory_stats() -> dict[str, int]:
        now = {"current": native.opkiln_allocated_bytes(), "peak": native.opkiln_peak_bytes()}
        kinds = ("allocated", "reserved", "active", "requested")
        return Counter({f"{kind}_bytes.all.{key}": now[key] for kind in kinds for key in now})

    names = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": of_device(nothing),
        "get_device_properties": of_device(lambda: properties),
        "get_arch_list": lambda: [f"sm_{gpu.card.arch}"],
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or gpu.card.arch >= 80
        ),
        "synchronize": of_device(torch.accelerator.synchronize),
        "Stream": Stream,
        "Event": Event,
        "current_stream": of_device(lambda: _same_stream(current_stream())),
        "default_stream": of_device(lambda: Stream(stream_id=0, device_index=0, device_type=1)),
        "set_stream": torch.accelerator.set_stream,
        "is_current_stream_capturing": lambda: False,
        "CUDAGraph": type("CUDAGraph", (), {"__init__": _refuse_graphs}),
        "graph_pool_handle": _refuse_graphs,
        "mem_get_info": of_device(
            lambda: (most_memory() - native.opkiln_allocated_bytes(), most_memory())
        ),
        "memory_stats": of_device(memory_stats),
        "reset_peak_memory_stats": of_device(native.opkiln_reset_peak),
        "reset_max_memory_allocated": of_device(native.opkiln_reset_peak),
        "reset_accumulated_memory_stats": nothing,
        "empty_cache": nothing,
        "ipc_collect": nothing,
    }
    for name, value in names.items():
        setattr(torch.cuda, name, value)
        # torch.cuda takes some names from its submodules, whose other functions call them there.
        for module in (torch.cuda.memory, torch.cuda.random, torch.cuda.streams, torch.cuda.graphs):
            if hasattr(module, name):
                setattr(module, name, value)
    for name in ("start", "stop"):
        setattr(torch.cuda.profiler, name, nothing)
    torch_private.replace("cuda_sleep", nothing)
    torch_private.replace("cuda_device", lambda: 0)
    torch_private.replace("cuda_stream", lambda _: 0)
    # Dynamo tells these two apart by identity, so each needs a function of its own.
    for name in ("cuda_exchange_device", "cuda_maybe_exchange_device"):
        torch_private.replace(name, lambda index: _index(index))
    Event.gpu = gpu
    _profile_only_the_host(gpu)
    _allocate_storages()
    torch.backends.cudnn.enabled = False
    torch.backends.cudnn.version = nothing
    torch.compile = _without_inductor(gpu, torch.compile)  # type: ignore[assignment]
