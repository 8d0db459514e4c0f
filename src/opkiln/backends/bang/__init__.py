"""The BANG C backend: .mlu kernels, on an MLU where there is one and else in the simulator."""

import torch

from opkiln.backends.runtime import Runtime


def open_runtime(device: torch.device) -> Runtime:
    from opkiln.backends.bang.cncc import chosen_compiler
    from opkiln.backends.bang.runtime import CnrtRuntime, NoDevice
    from opkiln.backends.bang.simulated import SimulatedBang

    try:
        return CnrtRuntime(cncc) if (cncc := chosen_compiler()) else SimulatedBang()
    except NoDevice:
        return SimulatedBang()
