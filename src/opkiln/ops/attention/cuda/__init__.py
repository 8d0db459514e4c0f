"""The CUDA variants of attention and its gradients, best first."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.dtypes import HALVES
from opkiln.core.registry import Variant
from opkiln.dispatch import register
from opkiln.ops.attention import FORWARD, GRADS, MASK_GRADS
from opkiln.ops.attention.cuda import flash, hopper, hopper_grad, sliced
from opkiln.ops.attention.naive import NAIVE
from opkiln.ops.attention.problem import Problem

_FLOAT32 = (torch.float32,)


def _needs_boxes(call: Call) -> str | None:
    problem = Problem.of(call)
    fits = problem.head_size <= 128 and problem.is_aligned
    return None if fits else "head sizes up to 128, in rows that start and end on 16 bytes"


def _has_few_queries(call: Call) -> bool:
    return call.tensor("q").shape[-2] <= flash.FEW_QUERIES


def _ladder(
    build: Callable[[str, PlanBuilder], None], on_hopper: Variant, **space: tuple[int, ...]
) -> list[Variant]:
    def rung(engine: str, name: str, dtypes: tuple[torch.dtype, ...]) -> Variant:
        return Variant(name, PlanBuilder.planner(partial(build, engine)), dtypes=dtypes)

    warps = {name: values for name, values in space.items() if name == "warps"}
    # Few queries go to `decode`, which multiplies as tf32x3 does. Their gradient must do so too.
    bf16x3 = replace(rung("Bf16x3", "bf16x3", _FLOAT32), suits=lambda c: not _has_few_queries(c))
    return [
        replace(on_hopper, dtypes=HALVES, min_arch=90, max_arch=90),
        replace(bf16x3, needs=_needs_boxes, min_arch=90, max_arch=90, space=warps),
        replace(rung("Mma", "mma", HALVES), needs=flash.needs_tensor_cores, space=space),
        replace(rung("Tf32x3", "tf32x3", _FLOAT32), min_arch=80, space=space),
        replace(rung("Fma", "tiled", _FLOAT32 + HALVES), needs=flash.needs_room),
        NAIVE,
    ]


_DECODE = Variant(
    "decode",
    PlanBuilder.planner(flash.decode),
    suits=_has_few_queries,
    dtypes=HALVES + _FLOAT32,
)
_SLICED = Variant(
    "sliced",
    PlanBuilder.planner(sliced.plan),
    sliced.needs,
    sliced.suits,
    dtypes=HALVES,
    space=sliced.SPACE,
)
_HOPPER = Variant("hopper", PlanBuilder.planner(hopper.forward), hopper.needs, space=hopper.SPACE)
_HOPPER_GRAD = Variant(
    "hopper", PlanBuilder.planner(hopper_grad.backward), hopper_grad.needs, space=hopper_grad.SPACE
)
_LADDER = _ladder(flash.forward, _HOPPER, warps=(4, 8), rows=(16, 32), step=(32, 64, 128))
register(*FORWARD, cuda=[_SLICED, _DECODE, *_LADDER])
register(*GRADS, cuda=_ladder(flash.backward, _HOPPER_GRAD))
register(*MASK_GRADS, cuda=[NAIVE])
