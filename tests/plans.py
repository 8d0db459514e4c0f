"""Plans for a GPU that is not there: made from tensors on the meta device, compiled by NVRTC."""

import re

import torch

from opkiln.backends.cuda import records
from opkiln.backends.runtime import fill_record
from opkiln.core.bound import Action
from opkiln.core.call import Target
from opkiln.core.errors import OpkilnError
from opkiln.core.plan import Fill, Launch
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


class RecordingGpu:
    """A runtime that binds steps as a real GPU's does, but compiles and loads nothing."""

    CUBIN = b"\x04\x17\x0c" + bytes(7) + b"\x30\x00"  # The first parameter is at 48.

    def __init__(self, backend="cuda", arch=90, entries=None):
        entries = entries or records.Entries(1, 2, 3)
        self.target, self.entries, self.sources = Target(backend, arch, 132), entries, {}

    def allocator(self, nbytes):
        return None

    def fail(self, status):
        raise OpkilnError(f"status {status}")

    def bind(self, step):
        if isinstance(step, Fill):
            return fill_record(step, self.entries.memset).step(Action.DEVICE_FILL, self.fail)
        kernel = self.sources.setdefault((step.source, step.most_threads), len(self.sources) + 1)
        record = records.launch_record(step, self.entries, kernel, self.CUBIN, self.target.arch)
        return record.step(Action.DEVICE_LAUNCH, self.fail)
