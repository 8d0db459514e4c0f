"""Masks on Hopper: which can be read, the room that they take, and the launch of mask_tiles.cuh."""

import math
from dataclasses import replace

import torch

from opkiln.backends.indexing import INDEX64, Space, are_aligned, ceil_div
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.dtypes import cpp_type
from opkiln.core.plan import Buffer, Launch, constant, struct
from opkiln.core.tensors import TensorInfo, dense
from opkiln.ops.attention.problem import Problem, View

MOST_LISTED = 256  # as in hopper_schedule.cuh
_FEWEST_TILES = 3  # along the keys; with fewer, a summary saves less than its launch costs


def needs(problem: Problem) -> str | None:
    mask = problem.views.get("mask")
    if mask is None or (mask.info.strides[-1] == 1 and are_aligned(mask.info.misalignment)):
        return None
    return "a mask that starts on 16 bytes, and is dense along the keys"


def shared_bytes(problem: Problem, queries: int, keys: int) -> int:
    """Return the size of a MaskTile of hopper_loads.cuh."""
    if not (mask := problem.views.get("mask")):
        return 0
    chunks = keys * mask.info.dtype.itemsize // 16 + 1
    return (queries if problem.masking == "Full" else 1) * 16 * (chunks | 1) + 16


def summarized(plan: PlanBuilder, problem: Problem, height: int, width: int) -> Problem:
    """Summarize the mask's tiles if that is worth a launch, and return the problem with them."""
    mask, across = problem.views.get("mask"), ceil_div(problem.keys, width)
    if mask is None or not _FEWEST_TILES <= across <= MOST_LISTED:
        return problem
    rows = problem.queries if problem.masking == "Full" else 1
    steps, down = mask.info.strides[:-2], ceil_div(rows, height)
    distinct = [size if step else 1 for size, step in zip(problem.heads, steps, strict=True)]
    tiles = dense((*distinct, down, across), torch.uint8)
    strides = [0 if n == 1 else step for n, step in zip(tiles.shape, tiles.strides, strict=True)]
    summaries = plan.reserve(tiles.numel)
    masks_type, masks = Space.of(distinct, steps, strides[:-2]).encode(INDEX64)
    kernel = ("mask_tiles.cuh", "attention_summarize_mask", cpp_type(mask.info.dtype), masks_type)
    arguments = (
        struct(summaries, INDEX64(*strides[-2:])),
        struct(Buffer(mask.slot), INDEX64(*mask.info.strides[-2:])),
        masks,
        constant("i", rows, problem.keys, height, across, down),
    )
    grid = (math.prod(tiles.shape), 1, 1)
    block = (width, 1 if problem.masking == "Keys" else 512 // width, 1)
    plan.add(Launch(sources_beside(__file__)(*kernel), arguments, grid, block, early=True))
    info = TensorInfo((*problem.heads, down, across), tuple(strides), torch.uint8)
    return replace(problem, views={**problem.views, "mask_tiles": View(summaries.slot, info)})
