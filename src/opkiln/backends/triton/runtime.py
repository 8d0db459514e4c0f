"""Launch Triton's cubins exactly as the CUDA backend launches NVRTC's."""

from dataclasses import replace
from typing import Any

import torch

from opkiln.backends.cuda.runtime import CudaRuntime
from opkiln.backends.runtime import Run
from opkiln.backends.triton.compiler import OLDEST_ARCH, compile_kernel, for_the_driver
from opkiln.core.errors import CompileError, OpkilnError
from opkiln.core.plan import Fill, Source, Step


class TritonRuntime(CudaRuntime):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        facts: Any = torch.cuda.get_device_properties(device)
        self.target = replace(self.target, backend="triton")
        if self.target.arch < OLDEST_ARCH:
            raise OpkilnError(
                f"{facts.name} is sm_{self.target.arch} and Triton needs sm_{OLDEST_ARCH} or "
                "later; use backend='cuda'"
            )
        self._most_shared = facts.shared_memory_per_block_optin

    def prepare(self, step: Step) -> Run:
        if isinstance(step, Fill):
            return super().prepare(step)
        binary = compile_kernel(step.source, self.target.arch)
        if binary.shared_bytes > self._most_shared:
            raise CompileError(
                f"{step.source.entry} needs {binary.shared_bytes} bytes of shared memory, and "
                f"this device has {self._most_shared}"
            )
        return super().prepare(for_the_driver(step, binary))

    def _compile(self, source: Source) -> tuple[str, bytes]:
        binary = compile_kernel(source, self.target.arch)
        return binary.symbol, binary.cubin
