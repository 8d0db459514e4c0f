"""A model of the time that a Hopper product takes. benchmarks/fit_costs.py fits its constants."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy

BOX = 64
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

    launch: float = 5.5
    multiply_box: float = 0.067
    least_step: float = 0.063
    share_box: float = 0.048
    load_box: float = 1 / 2150
    straddling: float = 2.5
    read_megabyte: float = 0.35
    start_tile: float = 0.3
    store_box: float = 0.15
    store_unaligned: float = 2.0
    second_launch: float = 2.35
    partial_megabyte: float = 0.5
    cluster: float = 0.2
    split_megabyte: float = 1.0


@functools.cache
def fitted(in_float32: bool) -> Costs:
    return Costs()


def microseconds(t: Traits, tilings: numpy.ndarray, c: Costs, in_float32: bool) -> Any:
    groups, width, cluster, splits, transposed = tilings.T
    m, n = numpy.where(transposed, t.n, t.m), numpy.where(transposed, t.m, t.n)
    blocks = t.matrices * _up(m, BOX * groups * cluster) * cluster * _up(n, width) * splits
    waves, boxes = _up(blocks, t.sms), groups * width / BOX
    loads = groups * (2 if in_float32 else 1) + width / BOX / cluster * (3 if in_float32 else 1)
    step = _overlapped(
        c.multiply_box * boxes * (6 if in_float32 else 1),
        c.least_step + c.share_box * boxes,
        c.load_box * loads * blocks / waves,
    )
    megabytes = t.matrices * (t.m + t.n) * t.k * (4 if in_float32 else 2) / 1e6
    steps = _overlapped(waves * _up(t.k, BOX * splits) * step, c.read_megabyte * megabytes)
    partials = 4e-6 * splits * t.matrices * t.m * t.n
    finish = (splits > 1) * (c.second_launch + c.partial_megabyte * partials)
    split = in_float32 * c.split_megabyte * t.matrices * n * t.k * 4e-6
    ends = waves * c.start_tile + c.store_box * boxes + c.cluster * (cluster - 1)
    return c.launch + steps + ends + finish + split + 0.01 * transposed


def _up(a: Any, b: Any) -> Any:
    return -(-a // b)


def _overlapped(*times: Any) -> Any:
    """Return the longest of the times, and a little more if others come close."""
    return sum(time**6 for time in times) ** (1 / 6)
