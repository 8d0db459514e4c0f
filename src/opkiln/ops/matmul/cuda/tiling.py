"""How a Hopper product is cut into tiles: the choices, and a model of the time that each takes."""

from collections.abc import Iterable
from typing import NamedTuple

from opkiln.backends.indexing import ceil_div, typical_of
from opkiln.ops.matmul.product import Matrices, Product

BOX = 64
WIDTHS = {1: (32, 64, 128, 192), 2: (64, 128, 144, 160, 192, 224, 256)}  # by groups
_MOST_SPLITS = 16
SPACE = {
    "groups": (1, 2),
    "width": (32, *WIDTHS[2]),
    "cluster": (1, 2),
    "splits": (1, 2, 4, 8),
}


class Tiling(NamedTuple):
    groups: int  # consumer warpgroups, of 64 rows each
    width: int
    cluster: int
    splits: int = 1  # of k

    def tiles(self, m: int, n: int) -> int:
        """Return the output tiles of one m x n matrix; those of one cluster count as one."""
        return ceil_div(m, BOX * self.groups * self.cluster) * ceil_div(n, self.width)

    def rows_of_b(self, k_major: bool) -> int:
        """Return how many 128-byte rows of shared memory b takes in one pipeline stage."""
        return self.width if k_major else ceil_div(self.width, BOX) * BOX


def possible_splits(product: Product) -> range:
    return range(1, max(1, min(_MOST_SPLITS, product.sizes[2] // (4 * BOX))) + 1)


def choices(product: Product, largest_cluster: int = 2) -> list[Tiling]:
    k_major, all_splits = product.b.is_k_major, possible_splits(product)
    return [
        Tiling(groups, width, cluster, splits)
        for groups, widths in WIDTHS.items()
        for width in widths
        if width >= BOX or k_major
        for cluster in ((1, 2) if width >= 128 and largest_cluster > 1 else (1,))
        for splits in all_splits
    ]


def quickest(product: Product, sms: int, among: Iterable[Tiling], passes: int = 1) -> Tiling:
    """Pick the tiling that a model of the time, in microseconds, finds quickest.

    The model was fitted on an H200. Each step of 64 along k takes `passes` products.
    """
    m, n, k, matrices = map(typical_of, (*product.sizes, product.batch.count))
    k_major = product.b.is_k_major
    a_straddles, b_straddles = _straddles(product.a), _straddles(product.b)
    from_memory = 2 * matrices * (m + n) * k / 3e6

    def estimate(tiling: Tiling) -> float:
        groups, width, cluster, splits = tiling
        blocks = matrices * tiling.tiles(m, n) * cluster * splits
        waves, boxes = ceil_div(blocks, sms), groups * width / BOX
        # The L2 cache merges requests for the same whole line, so there a cluster saves little.
        of_a = min(groups, m / BOX) * (2.5 if a_straddles else 1)
        if b_straddles:
            per_box = 2.5 if cluster == 1 else 1.1
        else:
            per_box = (1 if k_major or width % BOX == 0 else 1.6) / 1.04 ** (cluster - 1)
        of_b = per_box * tiling.rows_of_b(k_major) / BOX
        step = _overlapped(
            0.067 * boxes * passes,  # tensor cores
            0.063 + 0.048 * boxes,  # shared memory
            (of_a + of_b) * blocks / waves / 2150,  # the L2 cache
        )
        steps = _overlapped(waves * ceil_div(k, BOX * splits) * step, from_memory)
        epilogues = waves * (0.35 + 0.18 * groups * ceil_div(width, BOX))
        finish = 2.35 + splits * matrices * m * n / 4.8e5 if splits > 1 else 0
        return steps + epilogues + finish + 0.2 * (cluster - 1)

    return min(among, key=estimate)


def _straddles(x: Matrices) -> bool:
    """Tell whether a box's rows lie across two cache lines each."""
    return max(x.steps) % BOX != 0


def _overlapped(*times: float) -> float:
    """Return the longest of the times, and a little more if others come close."""
    return sum(time**6 for time in times) ** (1 / 6)
