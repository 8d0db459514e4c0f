"""The launches of hopper_grad.cu and hopper_wide_grad.cu."""

import itertools
import math

from opkiln.backends.cuda.limits import WARPGROUP, largest_cluster, most_shared_bytes
from opkiln.backends.indexing import ceil_div, typical_of
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, constant
from opkiln.ops.attention.cuda import hopper, mask_tiles
from opkiln.ops.attention.cuda.hopper import GROUP_ROWS
from opkiln.ops.attention.cuda.preprocess import preprocess
from opkiln.ops.attention.problem import Problem

_source = sources_beside(__file__)
_CACHED_BYTES = 24 << 20  # what heads that run together may ask of the L2 cache
# What starting a tile, sharing it, and starting a step cost, as a number of queries.
_TILE_COST, _EXCHANGE_COST, _STEP_COST = 200, 200, 32
SPACE = {"step": (64, 128), "cluster": (1, 2, 4)}


def _own_keys(problem: Problem) -> int:
    return 64 if hopper.head_size(problem) > 128 else 128


def _shared_bytes(problem: Problem, step: int) -> int:
    keys, head = _own_keys(problem), hopper.head_size(problem)
    inputs = 4 * (keys + 2 * step) * hopper.padded_head(problem)
    # Heads over 128 hold dS in 16 bits and P in float32. Other heads hold two alternating buffers
    # of dS, and their sums of dQ.
    between = (2 + 4) * keys * step if head > 128 else 4 * step * (keys + head)
    masks = keys // GROUP_ROWS * mask_tiles.shared_bytes(problem, step, GROUP_ROWS)
    # Two stages of three statistics for each query, the steps' descriptions, and the mbarriers.
    return ceil_div(inputs + between + masks + 24 * step + 160, 1024) * 1024


def _steps(call: Call, problem: Problem) -> list[int]:
    """Return the numbers of queries that a step has room for, the most first."""
    steps = (128, 64) if hopper.head_size(problem) <= 64 else (64,)
    return [n for n in steps if _shared_bytes(problem, n) <= most_shared_bytes(call.target)]


def needs(call: Call) -> str | None:
    problem = Problem.of(call)
    if call.option("deterministic"):
        return "deterministic algorithms to be off"
    if not (steps := _steps(call, problem)):
        return "a mask of fewer bits, at this head size"
    if call.tuned.get("step", steps[0]) not in steps:
        return f"one of these steps at this head size: {steps}"
    return hopper.needs_for_tma(problem)


def _step_and_cluster(call: Call, problem: Problem) -> tuple[int, int]:
    """Return the queries of a step, and how many blocks share a tile of keys.

    Sharing costs an exchange of dK and dV, and pays if there are too few tiles for the SMs.
    """
    queries, keys, kv_heads = map(
        typical_of, (problem.queries, problem.keys, problem.spaces[0].count)
    )
    tiles, sms = kv_heads * ceil_div(keys, _own_keys(problem)), call.target.processors
    is_even = problem.masking != "Full" and problem.sees_all_keys

    def cost(choice: tuple[int, int]) -> float:
        step, cluster = choice
        fixed = _TILE_COST + _EXCHANGE_COST * (cluster > 1)
        work = ceil_div(problem.heads[-1] * ceil_div(queries, step), cluster) * (step + _STEP_COST)
        if is_even:
            return ceil_div(tiles * cluster, sms) * (fixed + work)
        return max(fixed + work, tiles * cluster / sms * (fixed + 0.55 * work))

    clusters = [n for n in SPACE["cluster"] if n <= largest_cluster(call.target)]
    return min(itertools.product(_steps(call, problem), clusters), key=cost)


def backward(plan: PlanBuilder) -> None:
    call, problem = plan.call, Problem.of(plan.call, plan)
    head, keys = hopper.head_size(problem), _own_keys(problem)
    step, cluster = _step_and_cluster(call, problem)
    step = plan.choice("step", step)
    cluster = min(plan.choice("cluster", cluster), largest_cluster(call.target))
    problem = mask_tiles.summarized(plan, problem, step, keys)
    kv_heads, sums_of_head = problem.spaces[0].count, ceil_div(problem.queries, step) * (step // 64)
    sums, blocks = math.prod(problem.heads) * sums_of_head, kv_heads * ceil_div(problem.keys, keys)
    dq_bytes = sums * 64 * head * 4
    dq_sums = plan.reserve(dq_bytes)
    # Q and dO together take as much of the cache as the sums of dQ do.
    heads_together = min(max(_CACHED_BYTES * kv_heads // (2 * dq_bytes), 1), kv_heads)

    kind, argument = problem.encode(head)
    tensors = hopper.tma_tensors(problem, q=step, k=keys, v=keys, dout=step)
    name, shared_bytes = (
        "hopper_wide_grad" if head > 128 else "hopper_grad",
        _shared_bytes(problem, step),
    )
    gradients = Launch(
        _source(f"{name}.cu", f"attention_{name}", shared_bytes, step, kind),
        (*tensors, argument, dq_sums, constant("I", heads_together, cluster)),
        grid=(blocks * cluster, 1, 1),
        block=(3 * WARPGROUP, 1, 1),
        cluster=cluster,
        shared_bytes=shared_bytes,
        early=True,
    )
    rounding = Launch(
        _source("hopper_grad.cuh", "attention_round_dq", kind),
        (argument, dq_sums, constant("I", sums_of_head)),
        grid=(sums, 1, 1),
        block=(WARPGROUP, 1, 1),
        early=True,
    )
    plan.add(preprocess(problem, dq_sums, dq_bytes), gradients, rounding)
