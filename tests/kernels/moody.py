"""An operator whose candidates go wrong in every way, declared only while a tuner needs it."""

import contextlib
from pathlib import Path

import torch

from opkiln.core import registry
from opkiln.core.contract import Operator, Workload
from opkiln.core.plan import Buffer, Launch, Source, Work, constant
from opkiln.ops.common.pointwise import like_input, one_tensor
from opkiln.workbench.tune.search import Tuner
from opkiln.workbench.tune.trials import Job


def plan(call):
    source = Source((Path(__file__).with_suffix(".cpp"),), f"moody<{call.tuned.get('mood', 0)}>")
    return Work((Launch(source, (call.output(), Buffer(0), constant("q", call.inputs[0].numel))),))


class MoodyJob(Job):
    """A child that unpickles it imports this module, and so learns of the operator."""

    def __new__(cls, *fields):
        registry.add(
            MOODY, None, cpu=[registry.Variant("only", plan, space={"mood": (0, 1, 2, 3, 4)})]
        )
        return super().__new__(cls, *fields)


MOODY = Operator(
    "moody",
    "(Tensor x) -> Tensor",
    like_input,
    reference=lambda x: (2 * x.view(torch.float32)).view(x.dtype),
    workloads=(Workload("cpu", (100,), torch.float32, one_tensor()),),
)


def tune_it():
    from helpers import unregister  # The child, which imports this module too, does not need it.

    job = MoodyJob("moody", "cpu", None, (), (), False, 0)
    unregister(MOODY)
    with contextlib.closing(Tuner(timeout=4)) as tuner:
        (tunable,) = tuner.tunables(job)
        return tuner.search(job, tunable, 600, lambda trials: None)
