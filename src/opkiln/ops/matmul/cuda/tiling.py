"""How a Hopper product is cut into tiles: the choices, and the one that the cost model prefers."""

import functools
from typing import NamedTuple

import numpy

from opkiln.backends.cuda.limits import largest_cluster
from opkiln.backends.indexing import ceil_div, typical_of
from opkiln.core.call import Target
from opkiln.core.tensors import CACHE_LINE
from opkiln.ops.matmul.cuda import costs
from opkiln.ops.matmul.cuda.costs import BOX, Traits
from opkiln.ops.matmul.product import Matrices, Product, has_whole_vectors

WIDTHS = {
    1: (16, 32, 64, 96, 128, 192, 256),
    2: (32, 64, 96, 128, 144, 160, 176, 192, 208, 224, 256),
}
FLOAT32_WIDTHS = (16, 32, 48, 64, 80, 96, 112, 128)
_SPLITS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16)
_LEAST_PER_SPLIT = 4 * BOX
MOST_TOGETHER = 8  # warpgroups that add up their sums within a cluster, as in epilogues.cuh
SPACE = {
    "groups": (1, 2),
    "width": (16, *WIDTHS[2]),
    "cluster": (1, 2),
    "splits": (1, 2, 4, 8),
    "transposed": (0, 1),
    "together": (0, 1),
    "residents": (1, 2, 3),
}


class Tiling(NamedTuple):
    groups: int  # consumer warpgroups, of 64 rows each
    width: int
    cluster: int
    splits: int = 1  # of k
    transposed: int = 0  # 1 if the kernel computes c^T, so that the width counts rows of c
    together: int = 0  # 1 if the splits of a tile form a cluster, and add up their sums there
    residents: int = 1  # blocks on an SM, so that one's epilogue hides behind another's products

    @property
    def most_residents(self) -> int:
        """Each must have room for two stages."""
        is_plain = self.groups == self.cluster == self.splits == 1
        return 1 if not is_plain or self.width > 128 else 2 if self.width > 64 else 3

    @property
    def can_be_together(self) -> bool:
        has_room = self.groups * self.width <= 256 and self.groups * self.splits <= MOST_TOGETHER
        return has_room and self.cluster == 1 < self.splits

    def rows_of_b(self, k_major: bool) -> int:
        """Return how many 128-byte rows of shared memory b takes in one pipeline stage."""
        return self.width if k_major else ceil_div(self.width, BOX) * BOX

    def fits(self, product: Product, most_cluster: int) -> bool:
        across = product.a if self.transposed else product.b
        return (
            self.width in WIDTHS.get(self.groups, ())
            and (self.width >= BOX or across.is_k_major)
            and (self.cluster == 1 or (self.width >= 128 and self.cluster <= most_cluster))
            and (self.splits == 1 or self.splits * _LEAST_PER_SPLIT <= product.sizes[2])
            and self.residents <= self.most_residents
            and (not self.together or (self.can_be_together and self.splits <= most_cluster))
        )


def straddles(x: Matrices) -> bool:
    """Tell whether the rows of a Box lie across two cache lines each."""
    return max(x.steps) * x.info.dtype.itemsize % CACHE_LINE != 0


def traits_of(product: Product, sms: int) -> Traits:
    m, n, k, matrices = map(typical_of, (*product.sizes, product.batch.count))
    return Traits(
        m,
        n,
        k,
        matrices,
        (product.a.is_k_major, product.b.is_k_major),
        (straddles(product.a), straddles(product.b)),
        has_whole_vectors(product.c, True),
        sms,
    )


@functools.cache
def _every_tiling(in_float32: bool) -> numpy.ndarray:
    apart = [
        Tiling(groups, width, cluster, splits, transposed)
        for transposed in (0, 1)
        for groups in WIDTHS
        for width in (FLOAT32_WIDTHS if in_float32 else WIDTHS[groups])
        for cluster in ((1, 2) if width >= 128 and groups == 2 and not in_float32 else (1,))
        for splits in _SPLITS
    ]
    # Clusters of 5 to 7 would leave too many SMs over.
    together = [
        each._replace(together=1)
        for each in apart
        if each.can_be_together and not 4 < each.splits < 8
    ]
    crowded = [
        each._replace(residents=n + 1) for each in apart for n in range(1, each.most_residents)
    ]
    return numpy.array(apart if in_float32 else apart + together + crowded)


def choices(traits: Traits, most_cluster: int, in_float32: bool) -> numpy.ndarray:
    """Return the tilings that the rule chooses among, one in each row."""
    every = _every_tiling(in_float32)
    _, width, cluster, splits, transposed, together, residents = every.T
    is_k_major = numpy.where(transposed, *traits.k_major)
    has_terms = (splits == 1) | (splits * _LEAST_PER_SPLIT <= traits.k)
    has_terms &= (residents == 1) | (traits.k <= costs.SHORT)
    blocks = cluster * splits**together  # of a cluster
    # A b that is not K-major comes in whole Boxes, which load slowly unless they start on 64 bytes.
    loads_well = is_k_major | ((width >= BOX) & (in_float32 | (width % 32 == 0)))
    return every[loads_well & (blocks <= most_cluster) & has_terms]


@functools.lru_cache(maxsize=1024)
def _quickest(traits: Traits, most_cluster: int, in_float32: bool) -> Tiling:
    among = choices(traits, most_cluster, in_float32)
    times = costs.microseconds(traits, among, costs.fitted(in_float32), in_float32)
    return Tiling(*map(int, among[times.argmin()]))


def quickest(product: Product, target: Target) -> Tiling:
    return _quickest(traits_of(product, target.processors), largest_cluster(target), False)


def quickest_in_float32(product: Product, target: Target) -> Tiling:
    return _quickest(traits_of(product, target.processors), 1, True)
