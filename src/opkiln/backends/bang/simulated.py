"""Run BANG C plans on CPU tensors, in the simulator."""

from opkiln.backends.bang.steps import library_text
from opkiln.backends.simulated import SimulatedRuntime
from opkiln.core.call import Target
from opkiln.core.plan import Source
from opkiln.sim.bang.build import ARCH, CORES, DEVICE, build_library


class SimulatedBang(SimulatedRuntime):
    target = Target("bang", ARCH, CORES)
    device = DEVICE

    def build(self, source: Source, checked: bool, counted: bool) -> bytes:
        return build_library(library_text(source))
