"""The CPU backend: C++ built at first use, run on the threads of PyTorch."""

from dataclasses import replace

import torch

from opkiln.backends.runtime import Runtime
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Work
from opkiln.core.registry import Variant


def open_runtime(device: torch.device) -> Runtime:
    from opkiln.backends.cpu.runtime import CpuRuntime

    return CpuRuntime()


def with_tunable_threads(variant: Variant) -> Variant:
    """Every CPU kernel gives the same bits on any number of threads, so any may use fewer."""

    def plan(call: Call) -> Work:
        work, most = variant.plan(call), call.tuned.get("threads")
        if most is None:
            return work
        steps = (replace(s, most_threads=most) if isinstance(s, Launch) else s for s in work.steps)
        return replace(work, steps=tuple(steps))

    return replace(variant, plan=plan, space={**variant.space, "threads": (1, 2, 4, 8, 16, 32, 64)})
