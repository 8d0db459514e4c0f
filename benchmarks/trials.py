"""Bind one call to a GPU in many ways, so that the ways can be timed in turns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from opkiln.backends import runtime_for
from opkiln.core.contract import Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.tuning import Key, Parameters
from opkiln.dispatch import executor, planning
from opkiln.dispatch.binding import Binder
from opkiln.dispatch.direct import infos


def trial(
    op: Operator, arguments: Sequence[Any], variant: str, parameters: Parameters
) -> Callable[[Sequence[Any]], Any]:
    """Return a function that runs the variant as if the tuner had chosen these parameters.

    It takes arguments like the given ones, so those need not be kept.
    """
    tensors, scalars, options = op.signature.split(tuple(arguments))
    device = tensors[0].device
    request = (infos(tensors), len(tensors), scalars, options, variant, False)
    binder = Binder(op, runtime_for("cuda", device), device, *request)
    sizes = [n for x in tensors if x is not None for n in (*x.shape, *x.stride())]
    with planning.recording() as records:
        binder.plan(sizes)
    chosen, call = records[0].variant, records[0].call
    if lack := chosen.lack(replace(call, tuned=parameters)):
        raise OpkilnError(f"{variant} needs {lack}")
    with planning.trying(Key.of(op, chosen, call), parameters):
        plan = binder.bind(sizes, [False] * len(sizes))
    numbers = plan.sizes.evaluate(sizes) or []

    def run(arguments: Sequence[Any]) -> Any:
        given = op.signature.split(tuple(arguments))[0]
        addresses = [0 if x is None else x.data_ptr() for x in given]
        stream = torch.cuda.current_stream().cuda_stream
        return executor.run(plan, numbers, addresses, scalars, stream)

    return run
