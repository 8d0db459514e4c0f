"""Load cubins into PyTorch's context, and launch them on its current stream."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opkiln.backends.cuda.compiler import OLDEST_ARCH, compile_kernel
from opkiln.backends.runtime import Allocate, Run, allocate_on, quick_allocator
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.packing import TENSOR_MAP_BYTES, lay_out
from opkiln.core.plan import Fill, Launch, Source, Step, TensorMap
from opkiln.core.tuning import Hardware

_MAX_ARGUMENT_BYTES = 4096
_PORTABLE_CLUSTER = 8
_REMEMBERED_MAPS = 256
# CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION and _PROGRAMMATIC_STREAM_SERIALIZATION.
_CLUSTER_DIMENSION, _EARLY_START = 4, 6
_ATTRIBUTE = struct.Struct("=I4x3I52x")
# A launch record: CUlaunchConfig (up to the stream, the stream, the rest), the length of the
# arguments, and the arguments.
_RECORD = "=32sQ24s"
_LENGTH_AT, _ARGUMENTS_AT = 56, 64


class _ThreadState(threading.local):
    """A launch record for each thread, and ready-made pointers into it."""

    def __init__(self) -> None:
        record = ctypes.create_string_buffer(_ARGUMENTS_AT + _MAX_ARGUMENT_BYTES)
        at = ctypes.addressof(record)
        # CU_LAUNCH_PARAM_BUFFER_POINTER, its value, CU_LAUNCH_PARAM_BUFFER_SIZE, its value, end.
        extra = (ctypes.c_void_p * 5)(1, at + _ARGUMENTS_AT, 2, at + _LENGTH_AT, 0)
        context = ctypes.c_void_p()
        self.parts = (
            memoryview(record),
            ctypes.byref(record),
            ctypes.byref(extra),
            context,
            ctypes.byref(context),
        )


_thread = _ThreadState()


class CudaRuntime:
    def __init__(self, device: torch.device) -> None:
        try:
            from cuda.bindings import driver
        except ImportError as error:
            raise OpkilnError("cuda-bindings is missing; install opkiln's `cuda` extra") from error

        facts = torch.cuda.get_device_properties(device)
        arch = 10 * facts.major + facts.minor
        self.target: Target = Hardware("cuda", arch, facts.multi_processor_count, facts.name)
        if self.target.arch < OLDEST_ARCH:
            raise OpkilnError(f"{facts.name} is sm_{self.target.arch}; opkiln needs sm_75 or later")
        self._driver = driver
        self._device = device
        # The two calls made on every launch skip cuda-bindings, which costs microseconds each.
        # A launch can wait for room in the queue, so only it lets go of the interpreter's lock.
        self._launch_kernel = ctypes.CDLL("libcuda.so.1").cuLaunchKernelEx
        self._get_context = ctypes.PyDLL("libcuda.so.1").cuCtxGetCurrent
        self._encode_map = ctypes.PyDLL("libcuda.so.1").cuTensorMapEncodeTiled
        self._call("cuInit", 0)
        self._context = self._call(
            "cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", device.index)
        )
        self._functions: dict[Source, Any] = {}
        self._shared_limits: dict[int, int] = {}
        self._attribute_arrays: dict[bytes, Any] = {}

    def allocator(self, nbytes: int) -> Allocate:
        quick, anywhere = quick_allocator(self._device), allocate_on(self._device)
        if torch.cuda.device_count() == 1:
            return quick
        index, current = self._device.index, torch._C._cuda_getDevice
        return lambda *layout: quick(*layout) if current() == index else anywhere(*layout)

    def compile(self, step: Launch) -> object:
        return self._compile(step.source)

    def prepare(self, step: Step) -> Run:
        return self._prepare_fill(step) if isinstance(step, Fill) else self._prepare_launch(step)

    def _prepare_fill(self, step: Fill) -> Run:
        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            stream = torch._C._cuda_getCurrentRawStream(self._device.index)
            with self._current():
                self._call("cuMemsetD8Async", addresses[step.slot], step.byte, step.nbytes, stream)

        return run

    def _prepare_launch(self, step: Launch) -> Run:
        if step.grid[0] >= 2**31 or max(step.grid[1:]) >= 2**16:
            raise OpkilnError(f"{step.source.entry}: the grid {step.grid} is past CUDA's limits")
        loaded = self._load(step)
        function = ctypes.c_void_p.from_param(int(loaded))
        layout, pick, rest, size, maps = lay_out(step.arguments)
        if maps:  # these come first, on a 64-byte boundary that the parameters need not start on
            skipped = self._call("cuFuncGetParamInfo", loaded, 0)
            layout, size = f"{skipped}x{layout}", skipped + size
        fill_record = struct.Struct(_RECORD + layout).pack_into
        geometry = struct.pack("=7I4x", *step.grid, *step.block, step.shared_bytes)
        attributes = struct.pack("=QI4xQ", *self._attributes(step), size)
        launch, get_context = self._launch_kernel, self._get_context
        get_stream = torch._C._cuda_getCurrentRawStream
        index, own_context = self._device.index, int(self._context)

        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            record, config, extra, context, context_pointer = _thread.parts
            arguments = pick(addresses + rest(scalars))
            fill_record(record, 0, geometry, get_stream(index), attributes, *arguments)
            get_context(context_pointer)
            if context.value == own_context:
                status = launch(config, function, None, extra)
            else:
                with self._current():
                    status = launch(config, function, None, extra)
            if status:
                self._fail(f"launching {step.source.entry}", status)

        encoders = [(recipe.slot, self._encoder(recipe)) for recipe in maps]

        def run_with_maps(addresses: list[Any], scalars: Sequence[Any]) -> None:
            run(addresses + [encode(addresses[slot]) for slot, encode in encoders], scalars)

        return run_with_maps if maps else run

    def _encoder(self, recipe: TensorMap) -> Callable[[int], bytes]:
        """From an address to the descriptor. PyTorch's allocator reuses addresses, so most hit."""
        rank = len(recipe.sizes)
        # Copies convert nothing, so the unsigned type of the size stands for every dtype.
        data_type = {1: 0, 2: 1, 4: 2, 8: 4}[recipe.itemsize]
        sizes, strides = ((ctypes.c_uint64 * rank)(*v) for v in (recipe.sizes, recipe.byte_strides))
        box, steps = ((ctypes.c_uint32 * rank)(*v) for v in (recipe.box, (1,) * rank))
        # No interleave, the 128-byte swizzle, 256-byte L2 fetches, zeros outside the tensor.
        settings = (sizes, strides, box, steps, 0, 3, 3, 0)

        @functools.lru_cache(maxsize=_REMEMBERED_MAPS)
        def encode(address: int) -> bytes:
            room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
            at = ctypes.c_void_p(ctypes.addressof(room) + -ctypes.addressof(room) % 64)
            with self._current():
                status = self._encode_map(at, data_type, rank, ctypes.c_void_p(address), *settings)
            if status:
                self._fail(f"encoding {recipe}", status)
            return ctypes.string_at(at, TENSOR_MAP_BYTES)

        return encode

    def _load(self, step: Launch) -> Any:
        """Load the step's function, and allow it its shared memory and its cluster."""
        with self._current():
            if (function := self._functions.get(step.source)) is None:
                symbol, cubin = self._compile(step.source)
                module = self._call("cuModuleLoadData", cubin)
                function = self._call("cuModuleGetFunction", module, symbol.encode())
                self._functions[step.source] = function
            # Other plans share the function, so its limit only ever grows.
            if step.shared_bytes > self._shared_limits.get(int(function), 0):
                self._shared_limits[int(function)] = step.shared_bytes
                self._allow(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", step.shared_bytes)
            if step.cluster > _PORTABLE_CLUSTER:
                self._allow(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return function

    def _compile(self, source: Source) -> tuple[str, bytes]:
        """Return the function's symbol and its cubin."""
        binary = compile_kernel(source, self.target.arch)
        return binary.symbol, binary.cubin

    def _allow(self, function: Any, attribute: str, value: int) -> None:
        name = getattr(self._driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        self._call("cuFuncSetAttribute", function, name, value)

    def _attributes(self, step: Launch) -> tuple[int, int]:
        """Return the address and length of a CUlaunchAttribute array that is never freed."""
        packed = b""
        if step.cluster > 1:
            packed += _ATTRIBUTE.pack(_CLUSTER_DIMENSION, step.cluster, 1, 1)
        if step.early and self.target.arch >= 90:
            packed += _ATTRIBUTE.pack(_EARLY_START, 1, 0, 0)
        if not packed:
            return 0, 0
        array = self._attribute_arrays.setdefault(packed, ctypes.create_string_buffer(packed))
        return ctypes.addressof(array), len(packed) // _ATTRIBUTE.size

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Make this device's context current on the calling thread, then restore what was."""
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            self._fail(name, int(status))
        return results[0] if results else None

    def _fail(self, action: str, status: int) -> None:
        _, text = self._driver.cuGetErrorString(self._driver.CUresult(status))
        raise OpkilnError(f"{action} on {self._device} failed: {text.decode()} (error {status})")
