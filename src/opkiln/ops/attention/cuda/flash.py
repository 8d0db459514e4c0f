"""The launches of flash.cu and flash_grad.cu: their tile configurations."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opkiln.backends.cuda.limits import WARP, most_shared_bytes
from opkiln.backends.indexing import ceil_div
from opkiln.core.builder import PlanBuilder
from opkiln.core.call import Call
from opkiln.core.plan import Argument, Launch, Source, instance
from opkiln.ops.attention.cuda import split_kv
from opkiln.ops.attention.cuda.preprocess import preprocess
from opkiln.ops.attention.problem import Problem

FEW_QUERIES = 16
_LEAST_KEYS_OF_A_SPLIT = 128


class TileConfig(NamedTuple):
    """The parameters of the struct of this name in tiles.cuh."""

    engine: str
    warps: int
    rows: int
    step: int
    is_swizzled: bool = False
    is_paired: bool = False

    @property
    def height(self) -> int:
        return self.warps * self.rows

    def head_size(self, problem: Problem) -> int:
        return (
            ceil_div(problem.head_size, 64) * 64 if self.engine == "Bf16x3" else problem.head_size
        )

    def shared_bytes(self, problem: Problem, kept_tiles: int) -> int:
        head = self.head_size(problem)
        padded = head * problem.dtype.itemsize + (0 if self.is_swizzled else 16)
        row = 3 * 2 * head if self.engine == "Bf16x3" else padded
        exchange = self.is_paired * 2 * self.height * self.step * 4
        return (kept_tiles * self.height + 2 * self.step) * row + exchange

    def fitted(self, call: Call, problem: Problem, kept_tiles: int) -> "TileConfig":
        """Halve the tiles until they fit in a block's shared memory."""
        config, least_step = self, 64 if self.engine == "Bf16x3" else 16
        while config.shared_bytes(problem, kept_tiles) > most_shared_bytes(call.target):
            if config.step > least_step:
                config = config._replace(step=config.step // 2)
            else:
                config = config._replace(warps=config.warps // 2)
        return config

    def launch(
        self, name: str, mode: object, problem: Problem, kept_tiles: int, *more: Argument
    ) -> Launch:
        """Launch the kernel of the file `name`.cu. The caller sets the grid."""
        kind, argument = problem.encode(self.head_size(problem))
        engine = instance("Swizzled", self.engine) if self.is_swizzled else self.engine
        config = instance("TileConfig", engine, *self[1:4], problem.is_aligned, self.is_paired)
        shared_bytes = self.shared_bytes(problem, kept_tiles)
        files = ("bf16x3_engine.cuh" if self.engine == "Bf16x3" else "engines.cuh", f"{name}.cu")
        entry = instance(f"attention_{name}", shared_bytes, mode, config, kind)
        source = Source(tuple(map(Path(__file__).with_name, files)), entry)
        block = ((1 + self.is_paired) * self.warps * WARP, 1, 1)
        return Launch(source, (argument, *more), block=block, shared_bytes=shared_bytes)


def needs_room(call: Call) -> str | None:
    kept_tiles = 2 if call.op.is_gradient else 1
    least = TileConfig("Fma", 1, 16, 16).shared_bytes(Problem.of(call), kept_tiles)
    fits = least <= most_shared_bytes(call.target)
    return None if fits else f"{least} bytes of shared memory"


def needs_tensor_cores(call: Call) -> str | None:
    has_them = call.target.arch >= 80 or call.tensor("q").dtype == torch.float16
    return needs_room(call) if has_them else "sm_80 or later, or float16"


def _short_tiles(engine: str, result_columns: int) -> TileConfig:
    """A step's tile of S must share the registers with a warp's 16 rows of results."""
    is_roomy = engine == "Bf16x3" or result_columns <= (128 if engine == "Mma" else 64)
    return TileConfig(engine, 4, 16, 64 if is_roomy else 32)


def _fills(call: Call, count: int, rows: int) -> bool:
    """Tell whether tiles of 128 rows, which use each operand twice, leave no SM idle."""
    return rows > 64 and count * ceil_div(rows, 128) >= call.target.processors


def forward(engine: str, plan: PlanBuilder) -> None:
    problem = Problem.of(plan.call)
    config = _short_tiles(engine, problem.head_size)
    if _fills(plan.call, math.prod(problem.heads), problem.queries):
        if engine == "Bf16x3":
            config = config._replace(warps=8)
        elif engine != "Fma" and problem.head_size <= 128:
            config = TileConfig(
                engine, 4, 32, 64 if engine == "Mma" or problem.head_size <= 64 else 32
            )
        elif engine == "Tf32x3":  # Only one block fits on an SM.
            config = config._replace(warps=8)
    tuned: dict[str, Any] = dict(plan.call.tuned)
    _add_forward(plan, problem, config._replace(**tuned), splits=1)


def decode(plan: PlanBuilder) -> None:
    problem, target = Problem.of(plan.call).with_group_as_queries(), plan.call.target
    engine = "Tf32x3" if problem.dtype == torch.float32 else "Mma"
    engine = "Fma" if needs_tensor_cores(plan.call) else engine
    row_bytes = problem.head_size * problem.dtype.itemsize
    step = 64 if engine == "Mma" and problem.head_size <= 128 else 32
    config = TileConfig(engine, 1, FEW_QUERIES, step, is_swizzled=row_bytes % 128 == 0)
    splits = min(
        # Each block is one warp, so it takes several to keep an SM's share of the bus busy.
        (8 if row_bytes <= 128 else 4) * target.processors // math.prod(problem.heads),
        problem.keys_seen // _LEAST_KEYS_OF_A_SPLIT,
        split_kv.most_splits(problem),
    )
    _add_forward(plan, problem, config, max(splits, 1))


def _add_forward(plan: PlanBuilder, problem: Problem, config: TileConfig, splits: int) -> None:
    config = config.fitted(plan.call, problem, 1)
    tiles = math.prod(problem.heads) * ceil_div(problem.queries, config.height)

    def launch(splits: int, *arguments: Argument) -> Launch:
        step = config.launch("flash", splits > 1, problem, 1, *arguments)
        return replace(step, grid=(tiles, splits, 1))

    split_kv.add(plan, problem, splits, config.step, launch)


def backward(engine: str, plan: PlanBuilder) -> None:
    problem = Problem.of(plan.call, plan)
    heads, kv_heads = math.prod(problem.heads), problem.spaces[0].count
    is_paired = engine == "Tf32x3" and problem.head_size > 128

    def launch(name: str) -> Launch:
        count, rows = (heads, problem.queries) if name == "Dq" else (kv_heads, problem.keys)
        results = 2 if name == "DkAndDv" else 1
        if engine == "Tf32x3" and problem.head_size <= 64 and _fills(plan.call, count, rows):
            config = TileConfig(engine, 4, 32, 32 // results)
        else:
            config = _short_tiles(engine, results * problem.head_size)._replace(is_paired=is_paired)
        config = config.fitted(plan.call, problem, 2)
        step = config.launch("flash_grad", f"Pass::k{name}", problem, 2)
        return replace(step, grid=(count * ceil_div(rows, config.height), 1, 1))

    holds_both = is_paired or problem.head_size <= (96 if engine == "Fma" else 128)
    passes = ["Dq", "DkAndDv"] if holds_both else ["Dq", "Dk", "Dv"]
    plan.add(*(each for each in (preprocess(problem), *map(launch, passes)) if each.grid[0]))
