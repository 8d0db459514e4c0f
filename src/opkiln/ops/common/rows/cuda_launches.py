"""What the CUDA forms of a row loop share: how its rows divide into vectors, and the launch."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import PlanBuilder
from opkiln.core.plan import Argument, Buffer, Launch, Source, instance, struct
from opkiln.ops.common.rows import RowLoop

Tuned = Mapping[str, int]
THREADS, SMALLEST_BLOCK, LARGEST_BLOCK = 256, 128, 1024
SUMMARY_BYTES = 48  # kMostSummaryBytes in row_rule.h
# Kernels are compiled for these numbers of vectors in a fragment, and others round up.
COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
# A thread's fragment may take this many registers for the streamed inputs, and for all inputs.
_STREAMED_REGISTERS, _INPUT_REGISTERS = 32, 40
_FEW_VECTORS = 2**18


def launch(
    loop: RowLoop,
    file: Path,
    kernel: str,
    parameters: tuple[object, ...],
    rows: tuple[str, Argument],
    *more: Argument,
) -> Launch:
    """Launch `kernel<parameters..., Rule, Rows>(rows, rule, more...)`. The caller sets the grid."""
    entry = instance(kernel, *parameters, loop.cpp, rows[0])
    source = Source((file, loop.rule.folder / "rules.h"), entry)
    return Launch(source, (rows[1], struct(*loop.members.values()), *more))


class Vectors(NamedTuple):
    """How a loop's rows divide into vectors."""

    loop: RowLoop
    width: int
    ragged: bool  # Rows start or end inside a vector.
    in_row: int  # at most
    streamed: int  # registers, for one vector of each streamed input
    parameters: int  # registers, for one vector of each parameter

    @staticmethod
    def of(loop: RowLoop) -> "Vectors":
        rows = loop.rows
        # Column sums need ragged rows to be evenly spaced; see column_sums.cuh.
        width, ragged = rows.vectors_along(not loop.column_sums or len(rows.space.axes) == 1)
        inputs = [rows.members[at] for at in rows.group("inputs") if not rows.members[at].is_absent]
        streamed, parameters = (
            sum(ceil_div(width * m.info.dtype.itemsize, 4) for m in inputs if m.is_streamed == kind)
            for kind in (True, False)
        )
        return Vectors(loop, width, ragged, max(1, rows.length // width), streamed, parameters)

    @property
    def rows(self) -> int:
        return self.loop.rows.space.count

    @property
    def are_few(self) -> bool:
        """Whether latency sets the time, and not bandwidth."""
        return self.rows * self.in_row <= _FEW_VECTORS

    @property
    def most_each(self) -> int:
        """The vectors that one thread can hold."""
        of_all = _INPUT_REGISTERS // (self.streamed + self.parameters)
        most = max(1, min(_STREAMED_REGISTERS // self.streamed, of_all))
        return max(count for count in COUNTS if count <= most)

    @property
    def is_late(self) -> bool:
        """Whether the parameters would crowd the row out, and so wait in the cache for the map."""
        is_long = self.in_row > THREADS * self.most_each
        crowds = self.parameters > self.streamed or (self.parameters == self.streamed and is_long)
        return crowds and not self.are_few

    @property
    def most_held(self) -> int:
        """The same as `most_each`, for the forms that can leave the parameters for later."""
        return self._replace(parameters=0).most_each if self.is_late else self.most_each

    @property
    def best_each(self) -> int:
        """The vectors of streamed inputs that leave an SM room for all of its warps."""
        most = min(_STREAMED_REGISTERS // self.streamed, COUNTS[-1])
        # float64 gains more from fewer merges than from more warps.
        return max(1, most if self.loop.rows.itemsize == 8 else most // 2)

    def lanes(self, each: int, most: int) -> int:
        """Return the threads that share a row, when each should hold so many vectors."""
        lanes = min(most, power_of_two_from(ceil_div(self.in_row, each)))
        # A row needs enough lanes to cover whole sectors together, and to take its ragged ends.
        for_sectors = min(8, power_of_two_from(self.in_row + 1) // 2)
        return max(lanes, for_sectors, 2 * self.width * self.ragged)

    def each(self, threads: int) -> int:
        """Return the vectors in a fragment when so many threads share a row."""
        return next(count for count in COUNTS if count * threads >= self.in_row)

    def launch(
        self,
        file: str,
        kernel: str,
        parameters: tuple[object, ...],
        grid: tuple[int, int],
        *more: Argument,
        **settings: int,
    ) -> Launch:
        """The first of a kernel's parameters is its number of threads."""
        rows = self.loop.rows
        encoded = rows.for_header(rows.index, width=self.width, ragged=self.ragged)
        path = INCLUDE_DIRS[0] / "rows" / f"{file}.cuh"
        step = launch(self.loop, path, kernel, parameters, encoded, *more)
        return replace(step, grid=(*grid, 1), block=(parameters[0], 1, 1), **settings)  # type: ignore[arg-type]

    def summarize_in_parts(self, plan: PlanBuilder, each: int) -> tuple[Buffer, int]:
        """Add a split form's first launch. Return the summaries, and how many each row has."""
        pieces = ceil_div(self.in_row, THREADS * each)
        parts = min(pieces, ceil_div(16 * plan.call.target.processors, self.rows))
        summaries = plan.reserve(self.rows * parts * SUMMARY_BYTES)
        parameters, grid = (THREADS, self.width, each, self.ragged), (self.rows, parts)
        plan.add(self.launch("split", "rows_split_summarize", parameters, grid, summaries))
        return summaries, parts
