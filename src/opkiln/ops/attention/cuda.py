"""The CUDA variants of attention and its gradients, best first."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from opkiln.backends.cuda.limits import most_shared_bytes
from opkiln.backends.indexing import ceil_div
from opkiln.core.plan import NULL, Launch, Source, Work, constant, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.attention import hopper
from opkiln.ops.attention.naive import NAIVE
from opkiln.ops.attention.problem import Problem, source

_NARROW = (torch.float16, torch.bfloat16)
_WARP = 32
_FEW_QUERIES = 16
_LEAST_KEYS_OF_A_SHARE = 128
_MOST_PARTIAL_BYTES = 4 << 20


class Cut(NamedTuple):
    """As in tiles.cuh."""

    engine: str
    warps: int
    rows: int
    step: int
    is_swizzled: bool = False

    @property
    def height(self) -> int:
        return self.warps * self.rows

    def head_size(self, problem: Problem) -> int:
        return hopper.head_size(problem) if self.engine == "Thirds" else problem.head_size

    def shared_bytes(self, problem: Problem, own_tiles: int) -> int:
        head = self.head_size(problem)
        padded = head * problem.dtype.itemsize + (0 if self.is_swizzled else 16)
        row = 3 * 2 * head if self.engine == "Thirds" else padded
        return (own_tiles * self.height + 2 * self.step) * row

    def fitted(self, call: Call, problem: Problem, own_tiles: int) -> "Cut":
        """Halved until it fits in a block's shared memory."""
        cut, least_step = self, 64 if self.engine == "Thirds" else 16
        while cut.shared_bytes(problem, own_tiles) > most_shared_bytes(call.target.arch):
            if cut.step > least_step:
                cut = cut._replace(step=cut.step // 2)
            else:
                cut = cut._replace(warps=cut.warps // 2)
        return cut

    def source(self, file: str, first: object, problem: Problem) -> Source:
        """The kernel of that file, whose template takes `first`, the cut and the problem."""
        kind, _ = problem.encode(problem.scoring, self.head_size(problem))
        files = f"{'thirds.cuh' if self.engine == 'Thirds' else 'engines.cuh'} {file}.cu"
        engine = instance("Swizzled", self.engine) if self.is_swizzled else self.engine
        cut = instance("Cut", engine, self.warps, self.rows, self.step, problem.is_aligned)
        return source(files, f"attention_{file}", first, cut, kind)


def _needs_room(call: Call) -> str | None:
    own_tiles = 2 if len(call.inputs) > 4 else 1
    least = Cut("Plain", 1, 16, 16).shared_bytes(Problem.of(call), own_tiles)
    return (
        None if least <= most_shared_bytes(call.target.arch) else f"{least} bytes of shared memory"
    )


def _needs_slabs(call: Call) -> str | None:
    problem = Problem.of(call)
    fits = problem.head_size <= 128 and problem.is_aligned
    return None if fits else "head sizes up to 128, in rows that start and end on 16 bytes"


def _short_cut(engine: str, held: int) -> Cut:
    """A step's scores share the registers with a warp's results, of 16 x `held` sums."""
    is_roomy = engine == "Thirds" or held <= (128 if engine == "Mma" else 64)
    return Cut(engine, 4, 16, 64 if is_roomy else 32)


def _fills(call: Call, count: int, rows: int) -> bool:
    """Whether tiles of 128 rows, which use each operand twice, leave no processor idle."""
    return rows > 64 and count * ceil_div(rows, 128) >= call.target.processors


def _forward(engine: str, call: Call) -> Work:
    problem = Problem.of(call)
    cut = _short_cut(engine, problem.head_size)
    if _fills(call, math.prod(problem.heads), problem.queries):
        if engine == "Thirds":
            cut = cut._replace(warps=8)
        elif engine != "Plain" and problem.head_size <= 128:
            cut = Cut(engine, 4, 32, 64 if problem.head_size <= 64 else 32)
    tuned: dict[str, Any] = dict(call.tuned)
    return _flash(call, problem, cut._replace(**tuned), shares=1)


def _decode(call: Call) -> Work:
    problem = Problem.of(call).with_group_as_queries()
    engine = "Plain" if call.target.arch < 80 else "Mma" if problem.dtype in _NARROW else "Split"
    # Each block is one warp, so it takes several to keep a processor's share of the bus busy.
    row_bytes = problem.head_size * problem.dtype.itemsize
    step = 64 if engine == "Mma" and problem.head_size <= 128 else 32
    cut = Cut(engine, 1, _FEW_QUERIES, step, is_swizzled=row_bytes % 128 == 0)
    shares = min(
        (8 if row_bytes <= 128 else 4) * call.target.processors // math.prod(problem.heads),
        problem.keys_seen // _LEAST_KEYS_OF_A_SHARE,
        _MOST_PARTIAL_BYTES // _partial_bytes(problem),
    )
    return _flash(call, problem, cut, max(shares, 1))


def _partial_bytes(problem: Problem) -> int:
    return math.prod(problem.heads) * problem.queries * (problem.head_size + 2) * 4


def _flash(call: Call, problem: Problem, cut: Cut, shares: int) -> Work:
    cut, heads = cut.fitted(call, problem, 1), math.prod(problem.heads)
    keys_of_share = max(1, ceil_div(problem.keys_seen, shares * cut.step)) * cut.step
    shares = max(1, ceil_div(problem.keys_seen, keys_of_share))
    kind, argument = problem.encode(problem.scoring)
    flash = Launch(
        cut.source("flash", shares > 1, problem),
        (argument, call.scratch() if shares > 1 else NULL, constant("i", keys_of_share)),
        grid=(heads * ceil_div(problem.queries, cut.height), shares, 1),
        block=(cut.warps * _WARP, 1, 1),
        shared_bytes=cut.shared_bytes(problem, 1),
    )
    if shares == 1:
        return Work((flash,))
    slices = 1024 // problem.head_size if shares > 8 else 1
    merge = Launch(
        source("flash.cu", "attention_merge", slices, kind),
        (argument, call.scratch(), constant("i", shares)),
        grid=(heads * problem.queries, 1, 1),
        block=(problem.head_size, slices, 1),
        early=True,
    )
    return Work((flash, merge), (shares * _partial_bytes(problem),))


def _backward(engine: str, call: Call) -> Work:
    problem = Problem.of(call)
    heads, groups = math.prod(problem.heads), problem.spaces[0].count

    def launch(name: str) -> Launch:
        count, rows = (heads, problem.queries) if name == "Queries" else (groups, problem.keys)
        results = 2 if name == "KeysAndValues" else 1
        if engine == "Split" and problem.head_size <= 64 and _fills(call, count, rows):
            cut = Cut(engine, 4, 32, 32 // results)
        else:
            cut = _short_cut(engine, results * problem.head_size)
        cut = cut.fitted(call, problem, 2)
        return Launch(
            cut.source("flash_grad", f"Pass::k{name}", problem),
            (problem.encode()[1],),
            grid=(count * ceil_div(rows, cut.height), 1, 1),
            block=(cut.warps * _WARP, 1, 1),
            shared_bytes=cut.shared_bytes(problem, 2),
        )

    holds_both = problem.head_size <= (96 if engine == "Plain" else 128)
    of_keys = ["KeysAndValues"] if holds_both else ["Keys", "Values"]
    launches = (problem.noting(), *map(launch, ["Queries", *of_keys]))
    return Work(tuple(each for each in launches if each.grid[0]), (problem.notes_bytes,))


def _has_few_queries(call: Call) -> bool:
    return call.inputs[0].shape[-2] <= _FEW_QUERIES


def _ladder(
    plan: Callable[[str, Call], Work], on_hopper: Variant, **space: tuple[int, ...]
) -> tuple[Variant, ...]:
    warps = {name: values for name, values in space.items() if name == "warps"}
    thirds = Variant("thirds", partial(plan, "Thirds"), _needs_slabs, space=warps)
    return (
        replace(on_hopper, dtypes=_NARROW, min_arch=90, max_arch=90),
        replace(thirds, dtypes=(torch.float32,), min_arch=90, max_arch=90),
        Variant("mma", partial(plan, "Mma"), dtypes=_NARROW, min_arch=80, space=space),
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
