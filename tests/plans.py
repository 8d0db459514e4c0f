"""Plans for a GPU that is not there: made from tensors on the meta device, compiled by NVRTC."""

import re

import torch

from opkiln.core.call import Target
from opkiln.core.plan import Launch
from opkiln.workbench.support import plans as planning


def on_meta(x):
    if not isinstance(x, torch.Tensor):
        return x
    whole = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="meta")
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


def plans_of(op, arguments, arch, variant=None, backward=True, backend="cuda"):
    """Plan a call and its gradient for 132 SMs. Raises NoKernelError if the variant refuses."""
    arguments = tuple(map(on_meta, arguments))
    return planning.plans_of(op, arguments, Target(backend, arch, 132), variant, backward)


def launches(plans):
    return [step for plan in plans for step in plan.steps if isinstance(step, Launch)]


def resources(binary):
    """Registers for each thread, and bytes of stack, where spills and indexed arrays go."""
    registers = int(re.search(r"Used (\d+) registers", binary.report)[1])
    return registers, int(re.search(r"(\d+) bytes stack frame", binary.report)[1])
