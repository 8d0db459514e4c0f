"""Run CUDA plans on CPU tensors, in the simulator."""

from typing import Any

from opkiln.backends.cuda.compiler import text_of
from opkiln.backends.simulated import SimulatedRuntime
from opkiln.core.call import Target
from opkiln.core.packing import lay_out
from opkiln.core.plan import Launch, Source
from opkiln.sim.cuda.build import DEVICE, build_kernel
from opkiln.sim.cuda.cards import CARDS, DEFAULT_ARCH


def target_of(arch: int, processors: int | None = None) -> Target:
    """Describe a simulated card to planners, with its own number of SMs unless one is given."""
    return Target("cuda", arch, processors or CARDS[arch].processors)


class SimulatedCuda(SimulatedRuntime):
    """`workbench.support.cards` changes the `target`, which is the card that is simulated."""

    target = target_of(DEFAULT_ARCH)
    device = DEVICE

    def build(self, source: Source, checked: bool, counted: bool) -> bytes:
        text = text_of(source)
        return build_kernel(text, f"ok::{source.entry}", checked, self.target.arch, counted)

    def operands(self, step: Launch, addresses: list[int]) -> list[Any]:
        maps = lay_out(step.arguments).maps
        return [*addresses, *(DEVICE.encode(recipe, addresses[recipe.slot]) for recipe in maps)]
