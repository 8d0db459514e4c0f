"""Launch Triton's cubins exactly as the CUDA backend launches NVRTC's."""

import torch

from opkiln.backends.cuda.runtime import CudaRuntime
from opkiln.backends.triton.compiler import OLDEST_ARCH, compile_kernel, for_the_driver
from opkiln.core.bound import BoundStep
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.plan import Fill, Source, Step


class TritonRuntime(CudaRuntime):
    backend = "triton"

    def __init__(self, device: torch.device, green_context: int = 0) -> None:
        super().__init__(device, green_context)
        if self.target.arch < OLDEST_ARCH:
            raise OpkilnError(
                f"{torch.cuda.get_device_name(device)} is sm_{self.target.arch} and Triton needs "
                f"sm_{OLDEST_ARCH} or later; use backend='cuda'"
            )

    def _largest_cluster(self, shared_bytes: int) -> int:
        return 1  # No Triton kernel here uses clusters.

    def bind(self, step: Step) -> BoundStep:
        if isinstance(step, Fill):
            return super().bind(step)
        binary = compile_kernel(step.source, self.target.arch)
        if binary.shared_bytes > self.target.shared_bytes:
            raise CompileError(
                f"{step.source.entry} needs {binary.shared_bytes} bytes of shared memory, and "
                f"this device has {self.target.shared_bytes}"
            )
        return super().bind(for_the_driver(step, binary))

    def _compile(self, source: Source) -> tuple[str, bytes]:
        binary = compile_kernel(source, self.target.arch)
        return binary.symbol, binary.cubin
