"""The CUDA variants of a reduction, best first."""

from typing import NamedTuple

from opkiln.backends.indexing import ceil_div, common_power_of_two, power_of_two_from
from opkiln.core.builder import PlanBuilder, sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Work
from opkiln.core.registry import Variant
from opkiln.core.tensors import ALIGNMENT
from opkiln.dispatch import register
from opkiln.ops.reduce import REDUCTIONS
from opkiln.ops.reduce.reduction import Reduction

_source = sources_beside(__file__)
THREADS = 256
ROW_BYTES = 128  # that a thread has in flight
COLUMN_BYTES = 128
_ACROSS_BYTES, _NARROW_BYTES = 512, 128
_FEW_THREADS = 2**16  # too few to hide memory's latency


class _Shaped(NamedTuple):
    launch: Launch
    steps: int  # of the kernel's loop, with the terms in one part
    resident: int = 4  # blocks on each SM


def _build_tuned(plan: PlanBuilder) -> None:
    reduction = Reduction.of(plan.call)
    whole, steps, resident = _shaped(reduction, 1)
    wanted = resident * plan.call.target.processors // whole.grid[0]
    # A second launch costs about as much as a few steps of the first.
    parts = max(1, min(wanted, steps // 2)) if steps > 8 else 1
    reduction.add_in_parts(plan, parts, tuned)


def _textbook(name: str) -> Variant:
    def launch(r: Reduction, parts: int) -> Launch:
        kind, argument = r.encode(r.kept, r.reduced)
        source = _source(f"{name}.cu", f"reduce_{name}", THREADS, kind)
        return Launch(source, (argument,), (r.kept.count, parts, 1), (THREADS, 1, 1))

    def build(plan: PlanBuilder) -> None:
        r = Reduction.of(plan.call)
        parts = max(1, min(r.reduced.count // (8 * THREADS), 65535 // r.kept.count))
        r.add_in_parts(plan, parts, launch)

    return Variant(name, PlanBuilder.planner(build))


def tuned(reduction: Reduction, parts: int = 1) -> Launch:
    return _shaped(reduction, parts).launch


def of_parts(reduction: Reduction) -> Launch:
    """Launch a `sum_of_parts`. Its terms are few and cached, so it wants many narrow blocks."""
    return _columns(reduction, 1, _NARROW_BYTES).launch


def _shaped(reduction: Reduction, parts: int) -> _Shaped:
    return (_columns if reduction.results_lie_side_by_side else _rows)(reduction, parts)


def _widest(reduction: Reduction) -> int:
    return min(8, ALIGNMENT // reduction.x_dtype.itemsize)


def _aligned_width(reduction: Reduction, across_results: bool) -> int:
    """Return the widest vector that is aligned everywhere, across results or along their terms."""
    kept = [(size, strides[1]) for size, strides in reduction.kept.axes]
    reduced = [(size, strides[0]) for size, strides in reduction.reduced.axes]
    (length, step), *others = kept + reduced if across_results else reduced + kept
    strides = [stride for size, stride in others if size > 1]
    limit = _widest(reduction) if step == 1 else 1
    return common_power_of_two(limit, length, reduction.x_misalignment, *strides)


def _rows(reduction: Reduction, parts: int) -> _Shaped:
    reduced, widest, size = reduction.reduced, _widest(reduction), reduction.x_dtype.itemsize
    width = _aligned_width(reduction, across_results=False)
    one_run = len(reduced.axes) == 1 and reduced.inner.strides == (1,)
    ragged = width < widest and one_run and reduced.count >= 4 * widest * widest
    width = widest if ragged else width
    vectors, unroll = reduced.in_steps_of(width), min(16, ROW_BYTES // (width * size))
    per_lane = (
        2 * unroll if reduction.kept.count * vectors.count > _FEW_THREADS * unroll else unroll
    )
    lanes = min(THREADS, power_of_two_from(ceil_div(vectors.count, per_lane)))
    # Enough lanes that a warp's load stays within a few lines, and to take a ragged run's ends.
    lanes = max(lanes, min(4, power_of_two_from(reduced.count * size // 32)), 2 * width * ragged)
    unroll = min(unroll, power_of_two_from(ceil_div(vectors.count, lanes)))
    kind, argument = reduction.encode(reduction.kept, vectors)
    launch = Launch(
        _source("rows.cu", "reduce_rows", THREADS, lanes, width, unroll, ragged, kind),
        (argument, reduction.index(reduced.count)),
        grid=(ceil_div(reduction.kept.count, THREADS // lanes), parts, 1),
        block=(THREADS, 1, 1),
        early=True,
    )
    return _Shaped(launch, ceil_div(vectors.count, lanes * unroll))


def _columns(reduction: Reduction, parts: int, across_bytes: int = _ACROSS_BYTES) -> _Shaped:
    width = _aligned_width(reduction, across_results=True)
    vector_bytes = width * reduction.x_dtype.itemsize
    vectors, terms = reduction.kept.in_steps_of(width), reduction.reduced.count
    unroll = min(16, COLUMN_BYTES // vector_bytes, power_of_two_from(terms))
    down = power_of_two_from(ceil_div(terms, 2 * unroll))
    # A thin matrix gets exactly as many threads across as it has vectors, so that none idles.
    breadth = vectors.count if vectors.count < 32 else power_of_two_from(vectors.count)
    across = max(THREADS // down, min(breadth, THREADS, across_bytes // vector_bytes))
    threads = across * (THREADS // power_of_two_from(across))
    kind, argument = reduction.encode(vectors, reduction.reduced)
    launch = Launch(
        _source("columns.cu", "reduce_columns", threads, across, width, unroll, kind),
        (argument, reduction.index(*reduction.kept.inner.strides)),
        grid=(ceil_div(vectors.count, across), parts, 1),
        block=(threads, 1, 1),
        early=True,
    )
    return _Shaped(
        launch, ceil_div(terms, threads // across * unroll), 8 if vector_bytes <= 2 else 4
    )


_TUNED = Variant("tuned", PlanBuilder.planner(_build_tuned))
register(*REDUCTIONS, cuda=[_TUNED, _textbook("shuffle"), _textbook("naive")])


def widening(call: Call) -> Work | None:
    """Plan a sum whose result is wider than its terms, or return None on another backend."""
    return _TUNED.plan(call) if call.target.backend == "cuda" and call.tensor("x").numel else None
