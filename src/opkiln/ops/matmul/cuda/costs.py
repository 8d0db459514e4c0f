"""A model of the time that a Hopper product takes. benchmarks/fit_costs.py fits its constants."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy

BOX = 64
SHORT = 8 * BOX  # Up to this k, a tile's epilogue is much of its time.
FILE = Path(__file__).with_name("costs.json")


class Traits(NamedTuple):
    """What the model knows of a product."""

    m: int
    n: int
    k: int
    matrices: int
    k_major: tuple[bool, bool]  # for a and b
    straddles: tuple[bool, bool]  # whether the rows of a Box lie across two cache lines each
    is_c_aligned: bool
    sms: int


class Costs(NamedTuple):
    """All are in microseconds, or are ratios. A step is 64 of k, and a Box is 64 x 64."""

    launch: float
    # A step lasts as long as the slowest of four things.
    multiply_box: float  # the tensor cores, for each Box of c
    least_step: float  # wgmma's own latency, to which share_box adds
    share_box: float  # each Box that wgmma reads from shared memory
    receive_box: float  # one SM's way in
    load_box: float  # the L2 cache, which serves all blocks at once
    straddling: float  # how much more a load costs if its rows lie across cache lines
    sideways: float  # the same for an operand that is not K-major
    # All steps together also wait for device memory.
    read_megabyte: float
    write_megabyte: float
    # Between tiles the tensor cores pause, for longer if the store is not deferred.
    start_tile: float
    pause: float
    pause_box: float
    crowding: float  # a ratio, for the steps of blocks that share an SM and its stages
    store_box: float
    store_last_box: float
    by_elements: float  # for a store without TMA
    store_unaligned: float  # a ratio, for the same
    store_transposed: float  # a ratio
    cluster: float
    # Splits of k are added up by another launch, or in a cluster.
    second_launch: float
    partial: float
    partial_megabyte: float
    sum_in_cluster: float
    exchange_box: float
    finish_box: float
    split_megabyte: float  # turning float32 into three parts


@functools.cache
def fitted(in_float32: bool) -> Costs:
    return Costs(**json.loads(FILE.read_bytes())["float32" if in_float32 else "16 bits"])


def defers(k: Any, has_more_tiles: Any, groups: Any, width: Any) -> Any:
    """Tell whether a tile is stored during the next. The largest has no room to do otherwise."""
    return (k > SHORT) & (width > BOX) & (has_more_tiles | (groups * width > 384))


def microseconds(t: Traits, tilings: numpy.ndarray, c: Costs, in_float32: bool) -> Any:
    """Return the time of each tiling. Its fields are the columns of `tilings`."""
    groups, width, cluster, splits, transposed, together, residents = tilings.T

    def sides(of_a: Any, of_b: Any) -> tuple[Any, Any]:
        return numpy.where(transposed, of_b, of_a), numpy.where(transposed, of_a, of_b)

    m, n = sides(t.m, t.n)
    blocks = t.matrices * _up(m, BOX * groups * cluster) * cluster * _up(n, width) * splits
    # A cluster lies within one group of up to 18 SMs, so large ones leave SMs over.
    sms = numpy.where(together & (splits > 2), t.sms * 6 // 7 // splits * splits, t.sms)
    waves, boxes = _up(blocks, numpy.maximum(sms, 1)), groups * width / BOX

    # A b that is not K-major comes in whole Boxes, which start on cache lines only if they fit.
    (a_along, b_along), (a_straddles, b_straddles) = sides(*t.k_major), sides(*t.straddles)
    b_straddles = b_straddles | (~b_along & (width % BOX != 0))
    of_a = groups * (1 + in_float32) * numpy.minimum(m / (BOX * groups), 1)
    of_b = numpy.where(b_along, width / BOX, _up(width, BOX)) * (1 + 2 * in_float32)
    of_b = of_b * numpy.minimum(n / width, 1)
    loads_a = of_a * c.straddling**a_straddles * c.sideways**~a_along
    loads_b = of_b * c.straddling**b_straddles * c.sideways**~b_along
    step = _overlapped(
        c.multiply_box * boxes,
        c.least_step + c.share_box * (boxes + groups),
        c.receive_box * (loads_a + loads_b),
        c.load_box * (loads_a + loads_b / cluster) * blocks / waves,
    )

    by_elements = numpy.logical_not(t.is_c_aligned) | ((width < BOX) & (transposed == 0))
    store = c.store_unaligned**by_elements * c.store_transposed**transposed * boxes
    steps = _up(t.k, BOX * splits) * step
    is_deferred = defers(t.k, waves > 1, groups, width)
    alone = steps + numpy.where(is_deferred, c.start_tile, c.pause + c.pause_box * store)
    steps = steps * c.crowding ** (residents > 1)
    tiles = steps + (waves - 1) * _overlapped(steps, alone / residents, c.store_box * store)
    megabytes = t.matrices * (4e-6 if in_float32 else 2e-6)
    memory = megabytes * (c.read_megabyte * (t.m + t.n) * t.k + c.write_megabyte * t.m * t.n)

    one_partial = c.partial + c.partial_megabyte * 4e-6 * t.matrices * t.m * t.n
    second_launch = c.second_launch + splits * one_partial
    stored = numpy.where(splits > 1, second_launch, c.by_elements * by_elements)
    stored += c.store_last_box * store + c.cluster * (cluster - 1)
    exchange = boxes * (c.exchange_box * (splits - 1) + c.finish_box) / splits
    summed = waves * (c.sum_in_cluster + exchange)
    parts = in_float32 * c.split_megabyte * megabytes * n * t.k
    return c.launch + parts + _overlapped(tiles, memory) + numpy.where(together, summed, stored)


def _up(a: Any, b: Any) -> Any:
    return -(-a // b)


def _overlapped(*times: Any) -> Any:
    """Return the longest of the times, and a little more if others come close."""
    return sum(time**6 for time in times) ** (1 / 6)
