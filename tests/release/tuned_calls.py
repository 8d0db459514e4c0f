"""Store a call as JSON, and plan it with no device, so that a tuning file can be tested on it."""

import torch

from opkiln.core.call import Target
from opkiln.core.dtypes import dtype_name
from opkiln.core.errors import NoKernelError
from opkiln.core.registry import preferably
from opkiln.core.tuning import Hardware
from opkiln.dispatch.planning import recording
from opkiln.workbench.support.plans import plans_of

TARGETS = {
    "cuda": Hardware("cuda", 90, 132, "A GPU"),
    "triton": Hardware("triton", 90, 132, "A GPU"),
    "cpu": Hardware("cpu", name="A CPU"),
    "bang": Target("bang", 592, 48),
}


def encoded(argument):
    if isinstance(argument, torch.Tensor):
        return {"tensor": [argument.shape, argument.stride(), dtype_name(argument.dtype)]}
    return {"dtype": dtype_name(argument)} if isinstance(argument, torch.dtype) else argument


def decoded(argument):
    match argument:
        case {"tensor": [shape, strides, dtype]}:
            return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
        case {"dtype": dtype}:
            return getattr(torch, dtype)
    return tuple(argument) if isinstance(argument, list) else argument


def planned(op, arguments, backend, variant):
    """Plan a call and its gradient, with `variant` for each operator that can use it."""
    backward = op.reference is not None  # The statistics of attention.stats take no gradient.
    with recording() as records:
        try:
            arguments = tuple(map(decoded, arguments))
            plans_of(op, arguments, TARGETS[backend], preferably(variant), backward)
        except NoKernelError:
            return []
    return records
