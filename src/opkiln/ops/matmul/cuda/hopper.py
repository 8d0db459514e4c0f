"""The launches of wgmma.cu and hopper.cu: their stages and their tensor maps."""

import math

from opkiln.backends.cuda.limits import largest_cluster, most_shared_bytes
from opkiln.backends.cuda.tensor_maps import BOX_ROW_BYTES, tma_tensor
from opkiln.backends.indexing import Index, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct, constant
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.cuda.tiling import BOX, SPACE, Tiling, quickest
from opkiln.ops.matmul.product import Matrices, Product, has_whole_vectors

_source = sources_beside(__file__)
BOX_BYTES = BOX * BOX_ROW_BYTES
BIAS_BYTES = 1024  # for each consumer warpgroup
_BARRIER_BYTES = 1024
WARPGROUP = 128
_MOST_STAGES = 16


def needs_sizes(call: Call) -> str | None:
    sizes = Product.of(call).sizes
    return None if sizes[2] and all(n < 2**31 - 1024 for n in sizes) else "sizes from 1 to 2^31"


def needs(call: Call) -> str | None:
    if call.tuned and not (
        set(call.tuned) >= set(SPACE) - {"transposed"}
        and Tiling(**call.tuned).fits(Product.of(call), largest_cluster(call.target))
    ):
        return "one of the tiles in tiling.py, clusters only of wide ones, and 256 terms a split"
    return needs_sizes(call)


def _operand(x: Matrices, index: Index, rows: int = BOX) -> Struct:
    return tma_tensor(x.slot, x.info, index, x.is_k_major, rows)


def wgmma(plan: GemmBuilder) -> None:
    plan.align_operands()
    product, index = plan.product, plan.product.index
    kind, argument = product.encode(index)
    shared_bytes = 3 * 4 * BOX_BYTES + _BARRIER_BYTES  # three stages of four boxes
    layouts = product.a.is_k_major, product.b.is_k_major
    launch = Launch(
        _source("wgmma.cu", "matmul_wgmma", shared_bytes, *layouts, kind),
        (_operand(product.a, index), _operand(product.b, index), argument),
        grid=(product.tiles(128, 128), 1, 1),
        block=(2 * WARPGROUP, 1, 1),
        shared_bytes=shared_bytes,
    )
    plan.add(launch)


def stages_and_bytes(call: Call, stage_bytes: int, other_bytes: int) -> tuple[int, int]:
    """Return the number of stages that fit, and the shared memory of the whole block."""
    other_bytes += _BARRIER_BYTES
    stages = min(_MOST_STAGES, (most_shared_bytes(call.target) - other_bytes) // stage_bytes)
    return stages, stages * stage_bytes + other_bytes


def hopper(plan: GemmBuilder) -> None:
    plan.align_operands()
    call, sms = plan.call, plan.call.target.processors
    tiling = Tiling(**call.tuned) if call.tuned else quickest(plan.product, call.target)
    groups, width, cluster, _, is_transposed = tiling
    c, index = plan.product.c, plan.product.index
    if is_transposed:
        plan.product = plan.product.transposed()
    product, a, b = plan.product, plan.product.a, plan.product.b
    # TMA is slow to fill in zeros, and rows of a past the last need none.
    rows_of_a = min(BOX, ceil_div(product.sizes[0], 8) * 8) if a.is_k_major else BOX
    rows_of_b = tiling.rows_of_b(b.is_k_major)
    box_rows = rows_of_b // cluster if b.is_k_major else math.gcd(rows_of_b // cluster, BOX)
    of_a, of_b = _operand(a, index, rows_of_a), _operand(b, index, box_rows)
    # TMA ends a row that it stores only on 16 bytes, whatever the map says.
    by_tma = has_whole_vectors(c, True) and (is_transposed or width >= BOX)
    stage_bytes = groups * BOX_BYTES + rows_of_b * BOX_ROW_BYTES
    tiles = product.tiles(BOX * groups * cluster, width)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        output = "PartialSums" if splits > 1 else "ByTma" if by_tma else "ByElements"
        # Without TMA this is never read.
        of_c = (
            tma_tensor(c.slot, c.info, index, rows=min(BOX, width)) if output == "ByTma" else of_a
        )
        epilogue_bytes = groups * (BIAS_BYTES + (0 if splits > 1 else 2 * BOX_BYTES))
        stages, shared_bytes = stages_and_bytes(call, stage_bytes, epilogue_bytes)
        shape = (groups, width, stages, cluster, box_rows, a.is_k_major, b.is_k_major)
        return Launch(
            _source("hopper.cu", "matmul_hopper", shared_bytes, *shape, f"Output::k{output}", kind),
            (of_c, of_a, of_b, argument, constant("I", tiles, splits, rows_of_a)),
            grid=(cluster * min(tiles * splits, sms // cluster), 1, 1),
            block=(WARPGROUP * (groups + 1), 1, 1),
            cluster=cluster,
            shared_bytes=shared_bytes,
            early=True,
        )

    plan.add_split_k(tiling.splits, BOX, launch)
