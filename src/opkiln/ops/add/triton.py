"""The Triton variants of add."""

from typing import Any

import torch

from opkiln.backends.pointwise import operands
from opkiln.backends.triton import pointwise
from opkiln.backends.triton.steps import Fixed, Steps, functions_beside
from opkiln.core.plan import Scalar
from opkiln.core.registry import register_named

_formula = functions_beside(__file__)


def _plan(steps: Steps) -> None:
    call = steps.call
    shape, dtype = call.outputs[0].shape, call.outputs[0].dtype
    views = [pointwise.in_parts(view) for view in operands(call, shape)]
    real = dtype.to_real()
    code = ("d" if real.itemsize == 8 else "f") if real.is_floating_point else "q"
    numbers = [Scalar(0, code, part) for part in (False, True)[: views[0].channels]]
    rest: tuple[Any, ...] = (*numbers * len(call.scalars), real)
    name = "either" if dtype == torch.bool else "add" + "_number" * len(call.scalars)
    if dtype.is_complex:
        name, rest = f"{name}_parts", (*rest, *(Fixed(view.channels) for view in views[1:]))
    pointwise.launch(steps, _formula(name), shape, views, rest)


register_named("add", triton=pointwise.variants(_plan))
register_named("add.number", triton=pointwise.variants(_plan))
