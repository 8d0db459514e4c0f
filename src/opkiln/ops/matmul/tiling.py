"""How a Hopper product is cut into tiles: the choices, and a model of the time that each takes."""

from collections.abc import Iterable
from typing import NamedTuple

from opkiln.backends.indexing import ceil_div
from opkiln.ops.matmul.product import Matrices, Product

SQUARE = 64
WIDTHS = {1: (32, 64, 128, 192), 2: (64, 128, 144, 160, 192, 224, 256)}  # by groups
_MOST_SPLITS = 16
SPACE = {
    "groups": (1, 2),
    "width": (32, *WIDTHS[2]),
    "cluster": (1, 2),
    "splits": (1, 2, 4, 8),
}


class Tiling(NamedTuple):
    groups: int  # of 64 rows
    width: int
    cluster: int
    splits: int = 1

    def tiles(self, m: int, n: int) -> int:
        """Of one matrix, counting a cluster's as one."""
        return ceil_div(m, SQUARE * self.groups * self.cluster) * ceil_div(n, self.width)

    def rows_of_b(self, along_inner: bool) -> int:
        """In a stage's `Breadth`."""
        return self.width if along_inner else ceil_div(self.width, SQUARE) * SQUARE


def possible_splits(product: Product) -> range:
    return range(1, max(1, min(_MOST_SPLITS, product.sizes[2] // (4 * SQUARE))) + 1)


def choices(product: Product) -> list[Tiling]:
    return [
        Tiling(groups, width, cluster, splits)
        for groups, widths in WIDTHS.items()
        for width in widths
        if width >= SQUARE or product.b.runs_along_inner
        for cluster in ((1, 2) if width >= 128 else (1,))
        for splits in possible_splits(product)
    ]


def quickest(product: Product, processors: int, among: Iterable[Tiling], passes: int = 1) -> Tiling:
    """By a model in microseconds, fitted on an H200. A step of 64 along k takes
    `passes` products."""
    (m, n, k), matrices = product.sizes, product.batch.count
    along_inner = product.b.runs_along_inner
    a_straddles, b_straddles = _straddles(product.a), _straddles(product.b)
    from_memory = 2 * matrices * (m + n) * k / 3e6

    def estimate(tiling: Tiling) -> float:
        groups, width, cluster, splits = tiling
        blocks = matrices * tiling.tiles(m, n) * cluster * splits
        waves, squares = ceil_div(blocks, processors), groups * width / SQUARE
        # The L2 cache merges requests for the same whole line, so there a cluster saves little.
        of_a = min(groups, m / SQUARE) * (2.5 if a_straddles else 1)
        if b_straddles:
            per_square = 2.5 if cluster == 1 else 1.1
        else:
            per_square = (1 if along_inner or width % SQUARE == 0 else 1.6) / 1.04 ** (cluster - 1)
        of_b = per_square * tiling.rows_of_b(along_inner) / SQUARE
        step = _overlapped(
            0.067 * squares * passes,  # tensor cores
            0.063 + 0.048 * squares,  # shared memory
            (of_a + of_b) * blocks / waves / 2150,  # the L2 cache
        )
        steps = _overlapped(waves * ceil_div(k, SQUARE * splits) * step, from_memory)
        epilogues = waves * (0.35 + 0.18 * groups * ceil_div(width, SQUARE))
        finish = 2.35 + splits * matrices * m * n / 4.8e5 if splits > 1 else 0
        return steps + epilogues + finish + 0.2 * (cluster - 1)

    return min(among, key=estimate)


def _straddles(x: Matrices) -> bool:
    """Whether a square's rows lie across two cache lines each."""
    return max(x.steps) % SQUARE != 0


def _overlapped(*times: float) -> float:
    """The longest, and a little more if others come close."""
    return sum(time**6 for time in times) ** (1 / 6)
