"""Let opkiln's own operators take the simulated GPU's tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from opkiln import backends
from opkiln.backends.cuda.simulated import SimulatedCuda, target_of
from opkiln.backends.runtime import Allocate, Run, allocate_on, slots_of
from opkiln.core.plan import Launch, Plan
from opkiln.core.tensors import TensorInfo
from opkiln.workbench.user_code.gpu import torch_device
from opkiln.workbench.user_code.gpu.state import SimulatedGpu


class _OnSimulatedGpu:
    """A backend's simulator, which takes plain addresses and so can be given device memory."""

    def __init__(self, gpu: SimulatedGpu, backend: str) -> None:
        self._simulator: Any = backends.runtime_for(backend, torch.device("cpu"))
        if backend == "cuda":
            self._simulator = SimulatedCuda()
            self._simulator.target = target_of(gpu.card.arch)
        self.target = self._simulator.target

    def allocator(self, nbytes: int) -> Allocate:
        return allocate_on(torch.device("cuda"))

    def compile(self, step: Launch) -> object:
        return self._simulator.compile(step)

    def prepare_plan(self, plan: Plan, inputs: Sequence[TensorInfo | None]) -> Run:
        simulate, slots = self._simulator.prepare_plan(plan, inputs), slots_of(plan, inputs)

        def run(addresses: list[int], scalars: Sequence[Any]) -> None:
            torch_device.runtime().oksim_open_to_host()
            simulate(addresses, scalars)
            # These kernels run unchecked, so their writes have not been noted.
            for address, slot in zip(addresses, slots, strict=True):
                if not slot.is_input:
                    torch_device.runtime().oksim_set_written(address, slot.nbytes)

        return run


def install(gpu: SimulatedGpu) -> None:
    backends.replace_the_gpu(lambda backend: _OnSimulatedGpu(gpu, backend))
