"""The CUDA variants of attention and its gradients, best first."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from opkiln.backends.indexing import ceil_div
from opkiln.core.plan import NULL, Launch, Work, constant, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.attention import hopper
from opkiln.ops.attention.naive import NAIVE
from opkiln.ops.attention.problem import Problem, source

_NARROW = (torch.float16, torch.bfloat16)
_WARP = 32
_FEW_QUERIES = 16
_LEAST_KEYS_OF_A_SHARE = 256
_SHARES_OF_A_PROCESSOR = 8
_MOST_PARTIAL_BYTES = 4 << 20


class Cut(NamedTuple):
    """As in tiles.cuh."""

    warps: int
    rows: int
    step: int

    @property
    def height(self) -> int:
        return self.warps * self.rows

    def shared_bytes(self, problem: Problem, own_tiles: int) -> int:
        row = problem.head_size * problem.dtype.itemsize + 16
        return (own_tiles * self.height + 2 * self.step) * row

    def spelled(self, engine: str, problem: Problem) -> str:
        return instance("Cut", engine, *self, problem.is_aligned)


def _most_shared_bytes(call: Call) -> int:
    return {75: 64, 80: 163, 90: 227, 100: 227}.get(call.target.arch, 99) * 1024


def _needs_room(call: Call) -> str | None:
    least = Cut(1, 16, 16).shared_bytes(Problem.of(call), 2 if len(call.inputs) > 4 else 1)
    return None if least <= _most_shared_bytes(call) else f"{least} bytes of shared memory"


def _fitting(cut: Cut, call: Call, problem: Problem, own_tiles: int) -> Cut:
    """Halve it until it fits in a block's shared memory."""
    while cut.shared_bytes(problem, own_tiles) > _most_shared_bytes(call):
        if cut.step > 16:
            cut = cut._replace(step=cut.step // 2)
        else:
            cut = cut._replace(warps=cut.warps // 2)
    return cut


def _step(engine: str, held: int) -> int:
    """A step's scores share the registers with a warp's results, of 16 x `held` sums."""
    return 64 if held <= (128 if engine == "Mma" else 64) else 32


def _forward(engine: str, call: Call) -> Work:
    problem = Problem.of(call)
    heads = math.prod(problem.heads)
    # With 32 rows a warp uses each operand twice, if there is still a block for every processor.
    fills = (
        problem.queries > 64 and heads * ceil_div(problem.queries, 128) >= call.target.processors
    )
    is_tall = engine == "Mma" and problem.head_size <= 128 and fills
    rows = 32 if is_tall else 16
    cut = Cut(4, rows, _step(engine, problem.head_size * rows // 16))
    return _flash(engine, call, problem, Cut(**{**cut._asdict(), **call.tuned}), shares=1)


def _decode(call: Call) -> Work:
    problem = Problem.of(call).with_group_as_queries()
    engine = "Plain" if call.target.arch < 80 else "Mma" if problem.dtype in _NARROW else "Split"
    heads, cut = math.prod(problem.heads), Cut(1, _FEW_QUERIES, 32)
    shares = min(
        _SHARES_OF_A_PROCESSOR * call.target.processors // heads,
        problem.keys_seen // _LEAST_KEYS_OF_A_SHARE,
        _MOST_PARTIAL_BYTES // _partial_bytes(problem),
    )
    return _flash(engine, call, problem, cut, max(shares, 1))


def _partial_bytes(problem: Problem) -> int:
    return math.prod(problem.heads) * problem.queries * (problem.head_size + 2) * 4


def _flash(engine: str, call: Call, problem: Problem, cut: Cut, shares: int) -> Work:
    cut, heads = _fitting(cut, call, problem, 1), math.prod(problem.heads)
    keys_of_share = max(1, ceil_div(problem.keys_seen, shares * cut.step)) * cut.step
    shares = max(1, ceil_div(problem.keys_seen, keys_of_share))
    kind, argument = problem.encode(problem.scoring)
    flash = Launch(
        source("flash.cu", "attention_flash", cut.spelled(engine, problem), shares > 1, kind),
        (argument, call.scratch() if shares > 1 else NULL, constant("i", keys_of_share)),
        grid=(heads * ceil_div(problem.queries, cut.height), shares, 1),
        block=(cut.warps * _WARP, 1, 1),
        shared_bytes=cut.shared_bytes(problem, 1),
    )
    if shares == 1:
        return Work((flash,))
    merge = Launch(
        source("flash.cu", "attention_merge", kind),
        (argument, call.scratch(), constant("i", shares)),
        grid=(heads * problem.queries, 1, 1),
        block=(problem.head_size, 1, 1),
    )
    return Work((flash, merge), (shares * _partial_bytes(problem),))


def _backward(engine: str, call: Call) -> Work:
    problem = Problem.of(call)
    heads, (kind, argument) = math.prod(problem.heads), problem.encode(problem.scoring)

    def launch(name: str) -> Launch:
        held = problem.head_size * (2 if name == "KeysAndValues" else 1)
        cut = _fitting(Cut(4, 16, _step(engine, held)), call, problem, 2)
        count, rows = (heads, problem.queries) if name == "Queries" else (groups, problem.keys)
        parameters = f"Pass::k{name}", cut.spelled(engine, problem), kind
        return Launch(
            source("flash_grad.cu", "attention_flash_grad", *parameters),
            (argument,),
            grid=(count * ceil_div(rows, cut.height), 1, 1),
            block=(cut.warps * _WARP, 1, 1),
            shared_bytes=cut.shared_bytes(problem, 2),
        )

    groups = problem.spaces[0].count
    holds_both = problem.head_size <= (128 if engine == "Mma" else 96)
    of_keys = ["KeysAndValues"] if holds_both else ["Keys", "Values"]
    launches = (problem.noting(), *map(launch, ["Queries", *of_keys]))
    return Work(tuple(each for each in launches if each.grid[0]), (problem.notes_bytes,))


def _has_few_queries(call: Call) -> bool:
    return call.inputs[0].shape[-2] <= _FEW_QUERIES


def _ladder(
    plan: Callable[[str, Call], Work], on_hopper: Variant, **space: tuple[int, ...]
) -> tuple[Variant, ...]:
    """Hopper's kernels have never run on a GPU, so they stand behind `mma` and run only by name."""
    return (
        Variant("mma", partial(plan, "Mma"), dtypes=_NARROW, min_arch=80, space=space),
        replace(on_hopper, dtypes=_NARROW, min_arch=90, max_arch=90),
        Variant("split", partial(plan, "Split"), dtypes=(torch.float32,), min_arch=80, space=space),
        Variant("tiled", partial(plan, "Plain"), _needs_room, dtypes=(torch.float32, *_NARROW)),
        NAIVE,
    )


FORWARD = (
    Variant("decode", _decode, suits=_has_few_queries, dtypes=(*_NARROW, torch.float32)),
    *_ladder(
        _forward,
        Variant("hopper", hopper.forward, hopper.needs, space=hopper.SPACE),
        warps=(4, 8),
        rows=(16, 32),
        step=(32, 64, 128),
    ),
)
BACKWARD = _ladder(_backward, Variant("hopper", hopper.backward, hopper.needs_backward))
MASK_BACKWARD = (NAIVE,)
