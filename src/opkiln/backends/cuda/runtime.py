"""Load cubins into the context of PyTorch's current stream, and bind launches to them."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import torch

from opkiln.backends.cuda import driver, records
from opkiln.backends.cuda.compiler import INCLUDE_DIRS, compile_kernel
from opkiln.backends.cuda.limits import OLDEST_ARCH
from opkiln.backends.runtime import allocate_on, fill_record
from opkiln.core import torch_private
from opkiln.core.bound import Action, Allocate, BoundStep
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Fill, Launch, Source, Step
from opkiln.core.tuning import Hardware

_PORTABLE_CLUSTER = 8


class CudaRuntime:
    """Serves a device's primary context, or one green context: a partition of its SMs."""

    backend = "cuda"

    def __init__(self, device: torch.device, green_context: int = 0) -> None:
        facts: Any = torch.cuda.get_device_properties(device)
        self._arch = 10 * facts.major + facts.minor
        if self._arch < OLDEST_ARCH:
            raise OpkilnError(f"{facts.name} is sm_{self._arch}; opkiln needs sm_75 or later")
        driver.call("cuInit", 0)
        driver.check_version()
        self._device, self._handle = device, driver.call("cuDeviceGet", device.index)
        self._context = green_context or int(driver.call("cuDevicePrimaryCtxRetain", self._handle))
        self.context_check = driver.context_check(self._context)
        self._functions: dict[Source, tuple[Any, bytes]] = {}
        self._shared_limits: dict[int, int] = {}
        self._partitions: dict[int, Self] = {}
        shared_bytes = facts.shared_memory_per_block_optin
        self.target: Target = Hardware(
            self.backend,
            self._arch,
            self._partition_size() if green_context else facts.multi_processor_count,
            facts.name,
            shared_bytes=shared_bytes,
            largest_cluster=self._largest_cluster(shared_bytes),
        )

    def _partition_size(self) -> int:
        kind = driver.bindings().CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        return driver.call("cuCtxGetDevResource", self._context, kind).sm.smCount

    def _largest_cluster(self, shared_bytes: int) -> int:
        """Ask how many blocks that each fill an SM can form a cluster, as a power of two."""
        if self._arch < 90:
            return 1
        probe = Source((INCLUDE_DIRS[0] / "probe.cuh",), "probe")
        function, _ = self._load(Launch(probe, (), cluster=16, shared_bytes=shared_bytes))
        config = driver.bindings().CUlaunchConfig()
        config.gridDimX, config.blockDimX, config.sharedMemBytes = 16, 1024, shared_bytes
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        with driver.inside(self._context):
            most = driver.call("cuOccupancyMaxPotentialClusterSize", function, config)
        return 1 << max(most, 1).bit_length() - 1

    def for_current_stream(self) -> Self:
        """Return this runtime, or that of the green context in which PyTorch is now working."""
        context = driver.green_context_of(torch_private.cuda_stream(self._device.index))
        if not context:
            return self
        with driver.inside(context):
            if int(driver.call("cuCtxGetDevice")) != int(self._handle):
                return self
        # A handle may be used again once its context is gone, but an id never is.
        identity = int(driver.call("cuCtxGetId", context))
        if identity not in self._partitions:
            self._partitions[identity] = type(self)(self._device, context)
        return self._partitions[identity]

    @contextlib.contextmanager
    def current_stream(self) -> Iterator[int]:
        """Enter the context, and give PyTorch's stream."""
        with driver.inside(self._context):
            yield torch_private.cuda_stream(self._device.index)

    def allocator(self, nbytes: int) -> Allocate:
        quick, anywhere = torch_private.empty_strided_cuda, allocate_on(self._device)
        if torch.cuda.device_count() == 1:
            return quick
        # The quick way allocates on the current device.
        index, current = self._device.index, torch_private.cuda_device
        return lambda *layout: quick(*layout) if current() == index else anywhere(*layout)

    def compile(self, step: Launch) -> object:
        return self._compile(step.source)

    def bind(self, step: Step) -> BoundStep:
        if isinstance(step, Fill):
            fail = partial(driver.fail, f"clearing memory on {self._device}")
            return fill_record(step, driver.entries().memset).step(Action.DEVICE_FILL, fail)
        function, cubin = self._load(step)
        record = records.launch_record(step, driver.entries(), int(function), cubin, self._arch)
        fail = partial(driver.fail, f"launching {step.source.entry} on {self._device}")
        return record.step(Action.DEVICE_LAUNCH, fail)

    def _load(self, step: Launch) -> tuple[Any, bytes]:
        """Load the step's function, and allow it its shared memory and its cluster."""
        with driver.inside(self._context):
            if step.source not in self._functions:
                symbol, cubin = self._compile(step.source)
                module = driver.call("cuModuleLoadData", cubin)
                function = driver.call("cuModuleGetFunction", module, symbol.encode())
                self._functions[step.source] = function, cubin
            function, cubin = self._functions[step.source]
            # Other plans share the function, so its limit only ever grows.
            if (shared_bytes := int(step.shared_bytes)) > self._shared_limits.get(int(function), 0):
                self._shared_limits[int(function)] = shared_bytes
                self._allow(function, "MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes)
            if step.cluster > _PORTABLE_CLUSTER:
                self._allow(function, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        return function, cubin

    def _compile(self, source: Source) -> tuple[str, bytes]:
        """Return the function's symbol and its cubin."""
        binary = compile_kernel(source, self._arch)
        return binary.symbol, binary.cubin

    def _allow(self, function: Any, attribute: str, value: int) -> None:
        name = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        driver.call("cuFuncSetAttribute", function, name, value)
