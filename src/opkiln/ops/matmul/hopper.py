"""The launches of hopper.cu and split.cu: their tiles by rule, and their tensor maps."""

from typing import NamedTuple

from opkiln.backends.cuda.tensor_maps import tensor_map
from opkiln.backends.indexing import Space, ceil_div
from opkiln.core.plan import Launch, Struct, TensorMap, Work, constant, struct
from opkiln.core.registry import Call
from opkiln.core.tensors import TensorInfo
from opkiln.ops.matmul.product import Matrices, Product, source
from opkiln.ops.matmul.staging import Staging, is_aligned

_SQUARE, _SQUARE_BYTES = 64, 8192
_SHARED_BYTES = 227 * 1024


class Tiling(NamedTuple):
    groups: int  # of 64 rows
    width: int
    cluster: int
    splits: int = 1

    def tiles(self, product: Product) -> int:
        """Counting a cluster's as one."""
        m, n, _ = product.sizes
        down = ceil_div(m, _SQUARE * self.groups * self.cluster)
        return product.batch.count * down * ceil_div(n, self.width)


# Microseconds of tensor-core work for one step of 64 along k, by (groups, width).
_STEP_TIMES = {(2, 256): 0.65, (2, 192): 0.49, (2, 128): 0.345, (1, 128): 0.18, (1, 64): 0.14}
_SPLIT_STEP_TIME = 2.1
_L2_SQUARES_PER_MICROSECOND = 1300
_MOST_SPLITS = 16
SPACE = {"groups": (1, 2), "width": (64, 128, 192, 256), "cluster": (1, 2), "splits": (1, 2, 4, 8)}


def needs(call: Call) -> str | None:
    product = Product.of(call)
    if call.tuned and (
        set(call.tuned) != set(SPACE) or Tiling(**call.tuned) not in _choices(product)
    ):
        return "one of the tiles in _STEP_TIMES, clusters only of wide ones, and 256 terms a split"
    return (
        None if product.sizes[2] and max(product.sizes) < 2**31 - 1024 else "sizes from 1 to 2^31"
    )


def _estimate(product: Product, processors: int, tiling: Tiling, step_time: float) -> float:
    """Microseconds, from a model fitted on an H100."""
    m, _, k = product.sizes
    blocks = tiling.tiles(product) * tiling.splits * tiling.cluster
    squares = min(tiling.groups, m / _SQUARE) + tiling.width / _SQUARE / (
        1.2 if tiling.cluster > 1 else 1
    )
    step = max(step_time, squares * min(blocks, processors) / _L2_SQUARES_PER_MICROSECOND)
    per_tile = ceil_div(k, _SQUARE * tiling.splits) * step + 0.3 + tiling.width / 256
    # Splits cost a launch, and their sums go out and come back at about 2 MB a microsecond.
    finish = 4 + 8 * tiling.splits * product.c.info.numel / 2e6 if tiling.splits > 1 else 0
    return ceil_div(blocks, processors) * per_tile + finish


def _splits(product: Product) -> range:
    return range(1, max(1, min(_MOST_SPLITS, product.sizes[2] // (4 * _SQUARE))) + 1)


def _choices(product: Product) -> list[Tiling]:
    return [
        Tiling(groups, width, cluster, splits)
        for groups, width in _STEP_TIMES
        for cluster in ((2, 1) if groups == 2 and width % 128 == 0 else (1,))
        for splits in _splits(product)
    ]


def _tiling(product: Product, processors: int) -> Tiling:
    choices = _choices(product)
    return min(choices, key=lambda t: _estimate(product, processors, t, _STEP_TIMES[t[:2]]))


def _tensor_map(x: Matrices, along_inner: bool) -> tuple[TensorMap, int]:
    return tensor_map(x.slot, x.info, along_inner)


def plan(call: Call) -> Work:
    staging = Staging(call)
    staging.align_operands()
    product, processors = staging.product, call.target.processors
    tiling = Tiling(**call.tuned) if call.tuned else _tiling(product, processors)
    groups, width, cluster, _ = tiling
    layouts = product.a.runs_along_inner, product.b.runs_along_inner
    # The copy engine ends a row that it stores only on 16 bytes, whatever the map says.
    by_tma = is_aligned(product.c, along_inner=True) and product.sizes[1] % 8 == 0
    # The copy engine is slow to fill in zeros, and rows of a past the last need none.
    rows_of_a = min(_SQUARE, ceil_div(product.sizes[0], 8) * 8) if layouts[0] else _SQUARE
    of_a = tensor_map(product.a.slot, product.a.info, layouts[0], rows_of_a)
    of_b = _tensor_map(product.b, layouts[1])
    recipes = (_tensor_map(product.c, True) if by_tma else of_a, of_a, of_b)
    maps, units = [recipe for recipe, _ in recipes], [unit for _, unit in recipes]
    stage_bytes, other_bytes = (
        (groups + width // _SQUARE) * _SQUARE_BYTES,
        2 * groups * _SQUARE_BYTES + 1024,
    )
    stages = min(8, (_SHARED_BYTES - other_bytes) // stage_bytes)
    tiles = tiling.tiles(product)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        parameters = (groups, width, stages, cluster, *layouts, by_tma, kind)
        return Launch(
            source("hopper.cu", "matmul_hopper", *parameters),
            (
                *maps,
                argument,
                struct(*map(product.index.divisor, units)),
                constant("I", tiles, splits, rows_of_a),
            ),
            grid=(cluster * min(tiles * splits, processors // cluster), 1, 1),
            block=(128 * (groups + 1), 1, 1),
            cluster=cluster,
            shared_bytes=stages * stage_bytes + other_bytes,
        )

    return staging.work(tiling.splits, _SQUARE, launch)


def split_suits(call: Call) -> bool:
    """Splitting the operands pays once each is used by enough of the other."""
    product = Product.of(call)
    m, n, k = product.sizes
    return min(m, n) >= 96 and k >= 64 and product.c.info.numel * k >= 2**28


def plan_split(call: Call) -> Work:
    staging = Staging(call)
    product, processors = staging.product, call.target.processors
    layouts = product.a.runs_along_inner, product.b.runs_along_inner
    maps, places = [], []
    for operand, along_inner in zip((product.a, product.b), layouts, strict=True):
        parts = staging.split_in_three(operand)
        *batch, outer, inner = parts.info.shape
        *steps, outer_step, inner_step = parts.info.strides
        between = outer * outer_step if along_inner else inner * inner_step
        info = TensorInfo(
            (*batch, 3, outer, inner), (*steps, between, *parts.steps), parts.info.dtype
        )
        maps.append(_tensor_map(Matrices(parts.slot, info), along_inner)[0])
        places.append([step // between for step in steps])
    # The kernel numbers matrices as `product.batch` does, which is in the order of c.
    space = Space.of(product.c.info.shape[:-2], product.c.info.strides[:-2], *places)
    places_type, places_argument = space.encode(product.index)
    choices = (Tiling(2, 128, 1, splits) for splits in _splits(product))
    tiling = min(choices, key=lambda t: _estimate(product, processors, t, _SPLIT_STEP_TIME))
    tiles = tiling.tiles(product)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        return Launch(
            source("split.cu", "matmul_split", *layouts, places_type, kind),
            (*maps, argument, places_argument, constant("I", tiles, splits)),
            grid=(min(tiles * splits, processors), 1, 1),
            block=(384, 1, 1),
            shared_bytes=24 * _SQUARE_BYTES + 1024,
        )

    return staging.work(tiling.splits, _SQUARE, launch)
