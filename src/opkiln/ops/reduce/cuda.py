"""The CUDA variants of a reduction, best first."""

from pathlib import Path

from opkiln.backends.indexing import Space, ceil_div, common_power_of_two, power_of_two_from
from opkiln.core.plan import Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.core.tensors import ALIGNMENT
from opkiln.ops.reduce.reduction import Reduction

THREADS = 256
UNROLL = 4
BLOCKS_PER_PROCESSOR = 4
ACROSS_BYTES = 512


def variants(combiner: str) -> list[Variant]:
    def tuned(call: Call) -> Work:
        reduction = Reduction.of(call, combiner)
        whole, steps = _tuned(reduction, 1)
        wanted = BLOCKS_PER_PROCESSOR * call.target.processors // whole.grid[0]
        # A second launch costs about as much as a few steps of the first.
        parts = max(1, min(wanted, steps // 2)) if steps > 8 else 1
        return reduction.in_parts(
            parts, call.scratch(), lambda r, n: _tuned(r, n)[0], lambda r: _tuned(r, 1)[0]
        )

    return [Variant("tuned", tuned)]


def _tuned(reduction: Reduction, parts: int) -> tuple[Launch, int]:
    """The launch, and how many steps its loop would take with the terms in one part."""
    return (_columns if reduction.results_lie_side_by_side else _rows)(reduction, parts)


def _widest(reduction: Reduction) -> int:
    return min(8, ALIGNMENT // reduction.x_dtype.itemsize)


def _aligned_width(reduction: Reduction, along: Space) -> int:
    """The widest vector along the inner axis of `along` that is aligned everywhere."""
    inner = along.inner
    others = [a for a in (*reduction.kept.axes, *reduction.reduced.axes) if a is not inner]
    strides = [axis.strides[-1] for axis in others if axis.size > 1]
    limit = _widest(reduction) if inner.strides[-1] == 1 else 1
    return common_power_of_two(limit, inner.size, reduction.x_misalignment, *strides)


def _unroll(reduction: Reduction, width: int) -> int:
    return min(16, UNROLL * ALIGNMENT // (width * reduction.x_dtype.itemsize))


def _rows(reduction: Reduction, parts: int) -> tuple[Launch, int]:
    reduced, widest = reduction.reduced, _widest(reduction)
    width = _aligned_width(reduction, reduced)
    one_run = len(reduced.axes) == 1 and reduced.inner.strides == (1,)
    ragged = width < widest and one_run and reduced.count >= 4 * widest * widest
    width = widest if ragged else width
    vectors, unroll = reduced.in_steps_of(width), _unroll(reduction, width)
    lanes = min(THREADS, power_of_two_from(ceil_div(vectors.count, 2 * unroll)))
    # Enough lanes that a warp's load stays within a few lines, and to take a ragged run's ends.
    spread = reduced.count * reduction.x_dtype.itemsize // 32
    lanes = max(lanes, min(4, power_of_two_from(spread)), 2 * width * ragged)
    unroll = min(unroll, power_of_two_from(ceil_div(vectors.count, lanes)))
    kind, argument = reduction.encode(reduction.kept, vectors)
    launch = Launch(
        _source("rows", THREADS, lanes, width, unroll, ragged, kind),
        (argument, reduction.index(reduced.count)),
        grid=(ceil_div(reduction.kept.count, THREADS // lanes), parts, 1),
        block=(THREADS, 1, 1),
    )
    return launch, ceil_div(vectors.count, lanes * unroll)


def _columns(reduction: Reduction, parts: int) -> tuple[Launch, int]:
    width = _aligned_width(reduction, reduction.kept)
    vectors, terms = reduction.kept.in_steps_of(width), reduction.reduced.count
    unroll = min(16, 2 * _unroll(reduction, width), power_of_two_from(terms))
    down = power_of_two_from(ceil_div(terms, 2 * unroll))
    a_run = min(THREADS, ACROSS_BYTES // (width * reduction.x_dtype.itemsize))
    narrow = vectors.count if vectors.count < 32 else power_of_two_from(vectors.count)
    across = max(THREADS // down, min(a_run, narrow))
    threads = across * (THREADS // power_of_two_from(across))
    kind, argument = reduction.encode(vectors, reduction.reduced)
    launch = Launch(
        _source("columns", threads, across, width, unroll, kind),
        (argument, reduction.index(reduction.kept.inner.strides[0])),
        grid=(ceil_div(vectors.count, across), parts, 1),
        block=(threads, 1, 1),
    )
    return launch, ceil_div(terms, threads // across * unroll)


def _source(name: str, *parameters: object) -> Source:
    return Source(
        (Path(__file__).with_name(f"{name}.cu"),), instance(f"reduce_{name}", *parameters)
    )
