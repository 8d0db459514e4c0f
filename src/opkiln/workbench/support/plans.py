"""Plan a call and its gradient from shapes alone, with no device and no data."""

from typing import Any

import torch

from opkiln.core.call import Target
from opkiln.core.contract import Backward, Operator
from opkiln.core.plan import Plan
from opkiln.core.registry import preferably
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch.planning import make_plan


def plans_of(
    op: Operator, arguments: Arguments, target: Target, variant: str | None, backward: bool
) -> list[Plan]:
    """Return the plan of a call and, with `backward`, the plans of its gradient."""
    plans = []

    def run(
        op: Operator, *arguments: Any, variant: str | None = preferably(variant), spare: Any = None
    ) -> Any:
        tensors, scalars, options = op.signature.split(arguments)
        infos: Any = tuple(
            x if x is None else TensorInfo.of(x, x.storage_offset() * x.itemsize) for x in tensors
        )
        plans.append(make_plan(op, target, infos, scalars, options, variant))
        outputs = plans[-1].outputs
        return op.signature.result(
            [torch.empty_strided(o.shape, o.strides, dtype=o.dtype, device="meta") for o in outputs]
        )

    outputs = as_tuple(run(op, *arguments, variant=variant))
    tensors, scalars, options = op.signature.split(arguments)
    if backward and op.gradient and tensors[0].dtype.is_floating_point and tensors[0].itemsize > 1:
        facts = [
            (None, None, False) if x is None else (tuple(x.shape), x.dtype, x.is_floating_point())
            for x in tensors
        ]
        shapes, dtypes, needed = zip(*facts, strict=True)
        saved = op.saved(tensors, outputs)
        op.gradient.rule(Backward(run, outputs, saved, shapes, dtypes, needed, scalars + options))
    return plans
