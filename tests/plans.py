"""Plans for a GPU that is not there: made from tensors on the meta device, compiled by NVRTC."""

import re

import torch

from opkiln.core.contract import Backward
from opkiln.core.errors import NoKernelError
from opkiln.core.plan import Launch
from opkiln.core.registry import Target
from opkiln.core.signature import as_tuple
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch.planning import make_plan


def on_meta(x):
    if not isinstance(x, torch.Tensor):
        return x
    whole = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype, device="meta")
    return whole.as_strided(x.shape, x.stride(), x.storage_offset())


class MetaSamples:
    """Stands in for Samples where only shapes matter, so that workloads take no memory."""

    def __init__(self, dtype):
        self.dtype = dtype

    def random(self, *shape, scale=1.0):
        return torch.empty(shape, dtype=self.dtype, device="meta")


def plans_of(op, arguments, arch, variant=None, backward=True):
    """The plans of a call and of its gradient on 132 processors; none if it does not apply."""
    target, plans = Target("cuda", arch, 132), []

    def run(op, *arguments, variant=variant and f"{variant}?"):
        tensors, scalars, options = op.signature.split(arguments)
        infos = tuple(
            x if x is None else TensorInfo.of(x, x.storage_offset() * x.itemsize) for x in tensors
        )
        plans.append(make_plan(op, target, infos, scalars, options, variant))
        outputs = plans[-1].outputs
        return op.signature.result(
            [torch.empty_strided(o.shape, o.strides, dtype=o.dtype, device="meta") for o in outputs]
        )

    arguments = tuple(map(on_meta, arguments))
    try:
        outputs = as_tuple(run(op, *arguments, variant=variant))
    except NoKernelError:
        return []
    tensors, scalars, options = op.signature.split(arguments)
    if backward and op.gradient and tensors[0].dtype.is_floating_point and tensors[0].itemsize > 1:
        saved = op.gradient.saved(tensors, outputs)
        facts = [
            (None, None, False) if x is None else (tuple(x.shape), x.dtype, True) for x in tensors
        ]
        shapes, dtypes, needed = zip(*facts, strict=True)
        op.gradient.rule(Backward(run, outputs, saved, shapes, dtypes, needed, scalars + options))
    return plans


def launches(plans):
    return [step for plan in plans for step in plan.steps if isinstance(step, Launch)]


def resources(binary):
    """Registers for each thread, and bytes of stack, where spills and indexed arrays go."""
    registers = int(re.search(r"Used (\d+) registers", binary.report)[1])
    return registers, int(re.search(r"(\d+) bytes stack frame", binary.report)[1])
