"""The launches of wgmma.cu, hopper.cu and bf16x3.cu: their stages and their tensor maps."""

import math

from opkiln.backends.cuda.limits import has_weak_tensor_cores, largest_cluster, most_shared_bytes
from opkiln.backends.cuda.tensor_maps import BOX_ROW_BYTES, tma_tensor
from opkiln.backends.indexing import Index, Space, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct, constant
from opkiln.core.tensors import TensorInfo
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.cuda.tiling import BOX, SPACE, Tiling, choices, possible_splits, quickest
from opkiln.ops.matmul.product import Matrices, Product, is_aligned

_source = sources_beside(__file__)
_BOX_BYTES = BOX * BOX_ROW_BYTES
_BARRIER_BYTES = 1024
_WARPGROUP = 128
_MOST_STAGES = 16


def _choices(call: Call, product: Product) -> list[Tiling]:
    return choices(product, largest_cluster(call.target))


def needs(call: Call) -> str | None:
    product = Product.of(call)
    if call.tuned and (
        set(call.tuned) != set(SPACE) or Tiling(**call.tuned) not in _choices(call, product)
    ):
        return "one of the tiles in tiling.py, clusters only of wide ones, and 256 terms a split"
    return (
        None if product.sizes[2] and max(product.sizes) < 2**31 - 1024 else "sizes from 1 to 2^31"
    )


def _operand(x: Matrices, index: Index, rows: int = BOX) -> Struct:
    return tma_tensor(x.slot, x.info, index, x.is_k_major, rows)


def wgmma(plan: GemmBuilder) -> None:
    plan.align_operands()
    product, index = plan.product, plan.product.index
    kind, argument = product.encode(index)
    shared_bytes = 3 * 4 * _BOX_BYTES + _BARRIER_BYTES  # three stages of four boxes
    layouts = product.a.is_k_major, product.b.is_k_major
    launch = Launch(
        _source("wgmma.cu", "matmul_wgmma", shared_bytes, *layouts, kind),
        (_operand(product.a, index), _operand(product.b, index), argument),
        grid=(product.batch.count * Tiling(2, 128, 1).tiles(*product.sizes[:2]), 1, 1),
        block=(2 * _WARPGROUP, 1, 1),
        shared_bytes=shared_bytes,
    )
    plan.add(launch)


def hopper(plan: GemmBuilder) -> None:
    plan.align_operands()
    call, product, index = plan.call, plan.product, plan.product.index
    a, b, c, sms = product.a, product.b, product.c, call.target.processors
    tiling = Tiling(**call.tuned) if call.tuned else quickest(product, sms, _choices(call, product))
    groups, width, cluster, _ = tiling
    # TMA ends a row that it stores only on 16 bytes, whatever the map says.
    by_tma = is_aligned(c, True) and product.sizes[1] % 8 == 0 and width >= BOX
    # TMA is slow to fill in zeros, and rows of a past the last need none.
    rows_of_a = min(BOX, ceil_div(product.sizes[0], 8) * 8) if a.is_k_major else BOX
    rows_of_b = tiling.rows_of_b(b.is_k_major)
    box_rows = rows_of_b // cluster if b.is_k_major else math.gcd(rows_of_b // cluster, BOX)
    of_a, of_b = _operand(a, index, rows_of_a), _operand(b, index, box_rows)
    of_c = tma_tensor(c.slot, c.info, index) if by_tma else of_a  # Without TMA it is never read.
    stage_bytes = groups * _BOX_BYTES + rows_of_b * BOX_ROW_BYTES
    other_bytes = 2 * groups * _BOX_BYTES + _BARRIER_BYTES
    stages = min(_MOST_STAGES, (most_shared_bytes(call.target) - other_bytes) // stage_bytes)
    shared_bytes = stages * stage_bytes + other_bytes
    tiles = product.batch.count * tiling.tiles(*product.sizes[:2])

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        shape = (groups, width, stages, cluster, box_rows, a.is_k_major, b.is_k_major, by_tma)
        return Launch(
            _source("hopper.cu", "matmul_hopper", shared_bytes, *shape, kind),
            (of_c, of_a, of_b, argument, constant("I", tiles, splits, rows_of_a)),
            grid=(cluster * min(tiles * splits, sms // cluster), 1, 1),
            block=(_WARPGROUP * (groups + 1), 1, 1),
            cluster=cluster,
            shared_bytes=shared_bytes,
            early=True,
        )

    plan.add_split_k(tiling.splits, BOX, launch)


def bf16x3_suits(call: Call) -> bool:
    """Splitting the operands pays once each is used by enough of the other."""
    product = Product.of(call)
    m, n, k = product.sizes
    is_large = min(m, n) >= 96 and k >= 64 and product.c.info.numel * k >= 2**28
    return is_large and not has_weak_tensor_cores(call.target)


def bf16x3(plan: GemmBuilder) -> None:
    product, sms = plan.product, plan.call.target.processors
    layouts = product.a.is_k_major, product.b.is_k_major
    all_parts = []
    for operand in (product.a, product.b):
        first = plan.split_in_three(operand)
        *batch, outer, inner = first.info.shape
        *steps, outer_step, inner_step = first.info.strides
        between = outer * outer_step if operand.is_k_major else inner * inner_step
        shape, strides = (*batch, 3, outer, inner), (*steps, between, *first.steps)
        all_parts.append(Matrices(first.slot, TensorInfo(shape, strides, first.info.dtype)))
    index = Index.covering(x.info for x in (product.c, *all_parts))
    tensors = [
        tma_tensor(x.slot, x.info, index, k_major)
        for x, k_major in zip(all_parts, layouts, strict=True)
    ]
    # The kernel numbers matrices as `product.batch` does, which is in the order of c.
    c = product.c.info
    space = Space.of(c.shape[:-2], c.strides[:-2], *(x.info.strides[:-3] for x in all_parts))
    parts_type, parts = space.encode(index)
    among = (Tiling(2, 128, 1, splits) for splits in possible_splits(product))
    tiling = quickest(product, sms, among, passes=6)
    tiles = product.batch.count * tiling.tiles(*product.sizes[:2])
    shared_bytes = 2 * 12 * _BOX_BYTES + _BARRIER_BYTES  # two stages of twelve boxes

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        return Launch(
            _source("bf16x3.cu", "matmul_bf16x3", shared_bytes, *layouts, parts_type, kind),
            (*tensors, argument, parts, constant("I", tiles, splits)),
            grid=(min(tiles * splits, sms), 1, 1),
            block=(3 * _WARPGROUP, 1, 1),
            shared_bytes=shared_bytes,
            early=True,
        )

    plan.add_split_k(tiling.splits, BOX, launch)
