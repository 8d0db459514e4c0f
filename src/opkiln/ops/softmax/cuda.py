"""The CUDA variants of softmax and its gradient, best first: when each applies, and its launch."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from opkiln.backends.indexing import Index, Space, ceil_div, power_of_two_from
from opkiln.core.plan import NULL, Argument, Launch, Source, Work, instance
from opkiln.core.registry import Call, Variant
from opkiln.ops.rows import Rows

THREADS = 256
_SMALLEST_BLOCK = 128
_FEW_VECTORS = 2**18  # so few that latency sets the time, not bandwidth
# Vectors for each thread that kernels are compiled for; others round up.
_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
_SUMMARY_BYTES = 16  # at most


class _Vectors(NamedTuple):
    """How a row moves."""

    width: int
    ragged: bool  # rows start or end inside a vector
    in_row: int  # at most
    most_held: int  # by one thread, in 32 registers

    @staticmethod
    def of(rows: Rows) -> "_Vectors":
        width, ragged = rows.vectors_along()
        held = 32 // (max(4, width * rows.itemsize) // 4) // (len(rows.tensors) - 1)
        count = max(1, rows.length // width)
        return _Vectors(width, ragged, count, min(held, _COUNTS[-1]))

    def held(self, threads: int) -> int:
        return next(count for count in _COUNTS if count * threads >= self.in_row)


def _launch(
    file: str,
    kernel: str,
    parameters: tuple[object, ...],
    rows: Rows,
    grid: tuple[int, int],
    threads: int,
    *extra: Argument,
    space: Space | None = None,
    cluster: int = 1,
) -> Launch:
    kind, argument = rows.for_header(Index.covering(rows.tensors), space)
    source = Source((Path(__file__).with_name(file),), instance(kernel, *parameters, kind))
    return Launch(source, (argument, *extra), (*grid, 1), (threads, 1, 1), cluster)


def _block_per_row(file: str, kernel: str) -> Callable[[Call], Work]:
    def plan(call: Call) -> Work:
        rows = Rows.of(call)
        return Work((_launch(file, kernel, (THREADS,), rows, (rows.space.count, 1), THREADS),))

    return plan


def _block(call: Call) -> Work:
    rows = Rows.of(call)
    vectors = _Vectors.of(rows)
    # Half of the most keeps the processor full of warps. float64 gains more from fewer merges.
    wanted = vectors.most_held if rows.itemsize == 8 else vectors.most_held // 2
    wanted = min(call.tuned.get("held", wanted), vectors.most_held)
    lanes = min(1024, power_of_two_from(ceil_div(vectors.in_row, wanted)))
    # Enough lanes to cover whole sectors together, and to take a ragged row's ends.
    lanes = max(lanes, min(8, power_of_two_from(vectors.in_row + 1) // 2))
    lanes = max(lanes, 2 * vectors.width * vectors.ragged)
    threads = max(lanes, call.tuned.get("threads", _SMALLEST_BLOCK))
    parameters = (threads, lanes, vectors.width, vectors.held(lanes), vectors.ragged)
    grid = (ceil_div(rows.space.count, threads // lanes), 1)
    return Work((_launch("block.cu", "softmax_block", parameters, rows, grid, threads),))


def _largest_cluster(call: Call) -> int:
    return 16 if call.target.arch == 90 else 8  # 8 is what every card with clusters promises


def _cluster(call: Call) -> Work:
    rows = Rows.of(call)
    vectors = _Vectors.of(rows)
    wanted = power_of_two_from(ceil_div(vectors.in_row, vectors.most_held))
    blocks = min(max(2, wanted // THREADS), _largest_cluster(call))
    threads = min(max(THREADS, wanted // blocks), 1024)
    parameters = (threads, blocks, vectors.width, vectors.held(blocks * threads), vectors.ragged)
    grid = (rows.space.count * blocks, 1)
    kernel = "softmax_cluster"
    return Work((_launch("cluster.cu", kernel, parameters, rows, grid, threads, cluster=blocks),))


def _split(call: Call) -> Work:
    rows = Rows.of(call)
    vectors = _Vectors.of(rows)
    held = 2 if rows.space.count * vectors.in_row <= _FEW_VECTORS else vectors.most_held
    pieces = ceil_div(vectors.in_row, THREADS * held)
    parts = min(pieces, ceil_div(16 * call.target.processors, rows.space.count))
    parameters = (THREADS, vectors.width, held, vectors.ragged)
    grid = (rows.space.count, parts)
    summarize, finish = (
        _launch("split.cu", kernel, parameters, rows, grid, THREADS, call.scratch())
        for kernel in ("softmax_split_summarize", "softmax_split_finish")
    )
    return Work(
        (summarize, replace(finish, early=True)), (rows.space.count * parts * _SUMMARY_BYTES,)
    )


def _columns(call: Call) -> Work:
    rows = Rows.of(call)
    cut = rows.cut_across(THREADS, 8 // len(call.inputs), 4 * call.target.processors)

    def launch(phase: str, scratch: Argument) -> Launch:
        parameters = (f"Phase::k{phase}", THREADS, cut.across, cut.width, cut.held)
        grid = (cut.blocks, cut.parts)
        return _launch(
            "columns.cu",
            "softmax_columns",
            parameters,
            rows,
            grid,
            THREADS,
            scratch,
            space=cut.space,
        )

    if cut.parts == 1:
        return Work((launch("Whole", NULL),))
    steps = (launch("Summarize", call.scratch()), launch("Finish", call.scratch()))
    return Work(steps, (cut.partial_results * _SUMMARY_BYTES,))


def _row_fits(threads: Callable[[Call], int]) -> Callable[[Call], str | None]:
    def needs(call: Call) -> str | None:
        vectors = _Vectors.of(Rows.of(call))
        most = threads(call) * vectors.most_held
        return (
            None if vectors.in_row <= most else f"rows of at most {most * vectors.width} elements"
        )

    return needs


def _cluster_suits(call: Call) -> bool:
    rows = Rows.of(call)
    vectors = _Vectors.of(rows)
    long = vectors.in_row > THREADS * vectors.most_held
    fills = rows.space.count * _largest_cluster(call) >= call.target.processors
    return long and (fills or vectors.in_row <= 4096 * vectors.most_held)


_TUNED = (
    Variant("columns", _columns, suits=lambda call: Rows.of(call).lie_side_by_side),
    Variant(
        "cluster",
        _cluster,
        needs=_row_fits(lambda call: 1024 * _largest_cluster(call)),
        suits=_cluster_suits,
        min_arch=90,
    ),
    Variant(
        "block",
        _block,
        space={"held": (1, 2, 4, 8), "threads": (64, 128, 256, 512)},
        needs=_row_fits(lambda call: 1024),
    ),
    Variant("split", _split),
)
FORWARD = (
    *_TUNED,
    Variant("online", _block_per_row("online.cu", "softmax_online")),
    Variant("naive", _block_per_row("naive.cu", "softmax_naive")),
)
BACKWARD = (*_TUNED, Variant("naive", _block_per_row("naive.cu", "softmax_grad_naive")))
