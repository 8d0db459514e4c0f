"""Run CUDA plans on CPU tensors, in the simulator."""

from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.backends.simulated import SimulatedRuntime
from opkiln.core.call import Target
from opkiln.core.plan import Source
from opkiln.core.sources import joined
from opkiln.sim.cuda.build import ARCH, DEVICE, PROCESSORS, build_kernel


class SimulatedCuda(SimulatedRuntime):
    target = Target("cuda", ARCH, PROCESSORS)
    device = DEVICE

    def build(self, source: Source, checked: bool) -> bytes:
        text = joined(source.files, INCLUDE_DIRS) + "using namespace ok;\n"
        return build_kernel(text, f"ok::{source.entry}", checked)
