"""The launches of hopper.cu and split.cu: their stages and their tensor maps."""

import math

from opkiln.backends.cuda.limits import most_shared_bytes
from opkiln.backends.cuda.tensor_maps import tensor_map
from opkiln.backends.indexing import Space, ceil_div
from opkiln.core.plan import Launch, Struct, Work, constant, struct
from opkiln.core.registry import Call
from opkiln.core.tensors import TensorInfo
from opkiln.ops.matmul.product import Product, source
from opkiln.ops.matmul.staging import Staging, is_aligned
from opkiln.ops.matmul.tiling import SPACE, SQUARE, Tiling, choices, possible_splits, quickest

_ROW_BYTES, _SQUARE_BYTES = 128, 8192
_MOST_STAGES = 16


def needs(call: Call) -> str | None:
    product = Product.of(call)
    if call.tuned and (
        set(call.tuned) != set(SPACE) or Tiling(**call.tuned) not in choices(product)
    ):
        return "one of the tiles in tiling.py, clusters only of wide ones, and 256 terms a split"
    return (
        None if product.sizes[2] and max(product.sizes) < 2**31 - 1024 else "sizes from 1 to 2^31"
    )


def plan(call: Call) -> Work:
    staging = Staging(call)
    staging.align_operands()
    product, processors = staging.product, call.target.processors
    tiling = Tiling(**call.tuned) if call.tuned else quickest(product, processors, choices(product))
    groups, width, cluster, _ = tiling
    layouts = product.a.runs_along_inner, product.b.runs_along_inner
    # The copy engine ends a row that it stores only on 16 bytes, whatever the map says.
    by_tma = is_aligned(product.c, True) and product.sizes[1] % 8 == 0 and width >= SQUARE
    # The copy engine is slow to fill in zeros, and rows of a past the last need none.
    rows_of_a = min(SQUARE, ceil_div(product.sizes[0], 8) * 8) if layouts[0] else SQUARE
    of_a = tensor_map(product.a.slot, product.a.info, layouts[0], rows_of_a)
    rows_of_b = tiling.rows_of_b(layouts[1])
    box = rows_of_b // cluster if layouts[1] else math.gcd(rows_of_b // cluster, SQUARE)
    of_b = tensor_map(product.b.slot, product.b.info, layouts[1], box)
    recipes = (tensor_map(product.c.slot, product.c.info) if by_tma else of_a, of_a, of_b)
    maps, units = [recipe for recipe, _ in recipes], [unit for _, unit in recipes]
    stage_bytes, other_bytes = (
        groups * _SQUARE_BYTES + rows_of_b * _ROW_BYTES,
        2 * groups * _SQUARE_BYTES + 1024,
    )
    stages = min(_MOST_STAGES, (most_shared_bytes(call.target.arch) - other_bytes) // stage_bytes)
    tiles = product.batch.count * tiling.tiles(*product.sizes[:2])

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        parameters = (groups, width, stages, cluster, box, *layouts, by_tma, kind)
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
            early=True,
        )

    return staging.work(tiling.splits, SQUARE, launch)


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
        maps.append(tensor_map(parts.slot, info, along_inner)[0])
        places.append([step // between for step in steps])
    # The kernel numbers matrices as `product.batch` does, which is in the order of c.
    space = Space.of(product.c.info.shape[:-2], product.c.info.strides[:-2], *places)
    places_type, places_argument = space.encode(product.index)
    among = (Tiling(2, 128, 1, splits) for splits in possible_splits(product))
    tiling = quickest(product, processors, among, passes=6)
    tiles = product.batch.count * tiling.tiles(*product.sizes[:2])

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        return Launch(
            source("split.cu", "matmul_split", *layouts, places_type, kind),
            (*maps, argument, places_argument, constant("I", tiles, splits)),
            grid=(min(tiles * splits, processors), 1, 1),
            block=(384, 1, 1),
            shared_bytes=24 * _SQUARE_BYTES + 1024,
            early=True,
        )

    return staging.work(tiling.splits, SQUARE, launch)
