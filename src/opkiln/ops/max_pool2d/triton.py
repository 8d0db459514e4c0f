"""The Triton variant of max_pool2d and its gradient."""

import math
from typing import Any

import torch

from opkiln.backends.indexing import ceil_div
from opkiln.backends.triton.steps import TritonSteps, functions_beside, variant
from opkiln.core.plan import Buffer
from opkiln.dispatch import register
from opkiln.ops.max_pool2d import FORWARD, GRAD
from opkiln.ops.max_pool2d.window import Pool

_MOST_UNROLLED = 25
_STRIDES = ("image", "channel", "row", "column")
_SLIDE = ("SIZE", "STRIDE", "PADDING", "DILATION", "cells", "pooled")


def _plan(steps: TritonSteps) -> None:
    pool = Pool.of(steps.call)
    fields: dict[str, Any] = {
        name: {"data": steps.pointer(at.slot), **dict(zip(_STRIDES, info.strides, strict=True))}
        for name, at, info in zip(
            ("cells", "pooled", "winners"), pool.pointers, pool.tensors, strict=True
        )
        if isinstance(at, Buffer)
    }
    numbers = zip(*pool.window[:4], pool.cells.shape[2:], pool.pooled.shape[2:], strict=True)
    for name, values in zip(("down", "across"), numbers, strict=True):
        size, stride, _, dilation = values[:4]
        overlap = (size - 1) * dilation // stride + 1  # the most windows that reach over one cell
        fields[name] = {**dict(zip(_SLIDE, values, strict=True)), "OVERLAP": overlap}
    turns = math.prod(
        fields[name]["OVERLAP" if pool.backward else "SIZE"] for name in ("down", "across")
    )
    fields |= {
        "channels": pool.cells.shape[1],
        "LAST": pool.channels_are_fastest,
        "WINNERS": pool.winners is not None,
        "TAPS": pool.winners is not None and pool.winners.dtype == torch.uint8,
        "UNROLL": turns if turns <= _MOST_UNROLLED else 1,
    }
    count = (pool.cells if pool.backward else pool.pooled).numel
    block = steps.choice("block", 512 if pool.channels_are_fastest or pool.backward else 256)
    kernel = functions_beside(__file__)("pool_grad" if pool.backward else "pool")
    grid, warps = ceil_div(count, block), steps.choice("warps", 4)
    steps.launch(kernel, grid, warps, 1, p=fields, count=count, BLOCK=block)


_SPACE = {"block": (128, 256, 512, 1024, 2048), "warps": (2, 4, 8)}
register(*FORWARD, GRAD, triton=[variant("direct", _plan, space=_SPACE)])
