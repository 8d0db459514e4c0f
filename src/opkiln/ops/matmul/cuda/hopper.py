"""The launches of wgmma.cu and hopper.cu: their stages and their tensor maps."""

import math
from dataclasses import replace

from opkiln.backends.cuda.limits import WARP, WARPGROUP, largest_cluster, most_shared_bytes
from opkiln.backends.cuda.tensor_maps import BOX_ROW_BYTES, tensor_map, tma_tensor
from opkiln.backends.indexing import Index, ceil_div
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct, constant, struct
from opkiln.ops.matmul.cuda.costs import defers
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.cuda.tiling import BOX, MOST_TOGETHER, SPACE, Tiling, quickest, straddles
from opkiln.ops.matmul.product import Matrices, Product, has_whole_vectors

_source = sources_beside(__file__)
BOX_BYTES = BOX * BOX_ROW_BYTES
BIAS_BYTES = 1024  # for each consumer warpgroup
_BARRIER_BYTES = 1024
_MOST_STAGES = 16
_WORTH_REALIGNING = 2560  # From these sides on, a copy costs less than loading straddling rows.


def needs_sizes(call: Call) -> str | None:
    sizes = Product.of(call).sizes
    return None if sizes[2] and all(n < 2**31 - 1024 for n in sizes) else "sizes from 1 to 2^31"


def needs(call: Call) -> str | None:
    if call.tuned and not (
        set(call.tuned) >= set(SPACE) - set(Tiling._field_defaults)
        and Tiling(**call.tuned).fits(Product.of(call), largest_cluster(call.target))
    ):
        return "a tiling that `Tiling.fits` in tiling.py allows"
    return needs_sizes(call)


def _operand(x: Matrices, index: Index, rows: int = BOX) -> Struct:
    return tma_tensor(x.slot, x.info, index, x.is_k_major, rows)


def wgmma(plan: GemmBuilder) -> None:
    plan.align_operands()
    product, index = plan.product.tiled(128, 128), plan.product.index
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


def stages_and_bytes(
    call: Call, stage_bytes: int, other_bytes: int, residents: int = 1
) -> tuple[int, int]:
    """Return the number of stages that fit, and the shared memory of the whole block."""
    other_bytes += _BARRIER_BYTES
    room = most_shared_bytes(call.target, residents)
    stages = min(_MOST_STAGES, (room - other_bytes) // stage_bytes)
    return stages, stages * stage_bytes + other_bytes


def schedule(tiles: int, splits: int, together: bool = False) -> Struct:
    """Return the `Schedule` of tile_scheduler.cuh."""
    return struct(Index(32).divisor(splits if together else tiles), constant("I", tiles * splits))


def _with_edge(x: Matrices, index: Index, box_rows: int) -> Struct:
    """Return a `TmaOperand` of hopper_operand.cuh. One wgmma takes 16 steps of k."""
    rows = x.info.shape[-2] if x.is_k_major else ceil_div(x.info.shape[-1], 16) * 16
    edge, _ = tensor_map(x.slot, x.info, x.is_k_major, (rows - 1) % box_rows + 1)
    return struct(_operand(x, index, box_rows), edge)


def _band(product: Product, tiling: Tiling) -> int:
    """Neighbouring SMs are served best if they share the side that has more tiles."""
    m, n, _ = product.sizes
    if ceil_div(n, tiling.width) < min(ceil_div(m, BOX * tiling.groups), 9):
        return 1 if tiling.cluster == 1 else 4
    return 16 // tiling.cluster


def can_add(call: Call) -> bool:
    """Tell whether the kernel can add its product to the result, at no cost in speed."""
    product = Product.of(call)
    return has_whole_vectors(product.c, True) and quickest(product, call.target).splits == 1


def hopper(plan: GemmBuilder, adds: bool = False) -> None:
    plan.align_operands()
    call, sms = plan.call, plan.call.target.processors
    tiling = Tiling(**call.tuned) if call.tuned else quickest(plan.product, call.target)
    if adds:  # It needs whole Boxes.
        tiling = tiling._replace(width=ceil_div(tiling.width, BOX) * BOX)
    groups, width, cluster = tiling[:3]
    c = plan.product.c
    if tiling.transposed:
        plan.product = plan.product.transposed()
    a, b, k = plan.product.a, plan.product.b, plan.product.sizes[2]
    # a is not shared by multicast, so rows that straddle cache lines cost most there.
    if straddles(a) and min(plan.product.sizes) >= _WORTH_REALIGNING:
        a = plan.repacked(a)
        plan.product = replace(plan.product, a=a)
    index, rows_of_b = plan.product.index, tiling.rows_of_b(b.is_k_major)
    box_rows = rows_of_b // cluster if b.is_k_major else math.gcd(rows_of_b // cluster, BOX)
    operands = _with_edge(a, index, BOX), _with_edge(b, index, box_rows)
    # TMA ends a row that it stores only on 16 bytes, whatever the map says.
    by_tma = has_whole_vectors(c, True) and (tiling.transposed or width >= BOX)
    stage_bytes = groups * BOX_BYTES + rows_of_b * BOX_ROW_BYTES
    tiles = plan.tile(BOX * groups * cluster, width, _band(plan.product, tiling))

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        together = bool(tiling.together and splits > 1)
        rounds = splits == 1 and not plan.product.is_widened
        is_deferred = bool(rounds and defers(k, tiles * cluster > sms, groups, width))
        if rounds:
            output = "AddedByTma" if adds else "ByTma" if by_tma else "ByElements"
            epilogue_bytes = (2 if is_deferred else ceil_div(width, BOX)) * BOX_BYTES
        elif together:
            slots = width // 8 + MOST_TOGETHER // groups - 1
            output, epilogue_bytes = "ClusterSum", slots * WARPGROUP * 16
        else:
            output, epilogue_bytes = "PartialSums", 0
        if output.endswith("ByTma"):
            of_c = tma_tensor(c.slot, c.info, index, rows=min(BOX, width), adds=adds)
        else:
            of_c = _operand(a, index)  # It is never read.
        other_bytes = groups * (BIAS_BYTES + epilogue_bytes)
        stages, shared_bytes = stages_and_bytes(call, stage_bytes, other_bytes, tiling.residents)
        shape = (groups, width, stages, cluster, box_rows, a.is_k_major, b.is_k_major)
        parameters = (shared_bytes, *shape, f"Output::k{output}", is_deferred, kind)
        items = tiles * splits
        blocks = items if together else cluster * min(items, tiling.residents * sms // cluster)
        return Launch(
            _source("hopper.cu", "matmul_hopper", *parameters),
            (of_c, *operands, argument, schedule(tiles, splits, together)),
            grid=(blocks, 1, 1),
            block=(WARPGROUP + WARP if groups == 1 else 3 * WARPGROUP, 1, 1),
            cluster=int(splits) if together else cluster,
            shared_bytes=shared_bytes,
            early=True,
        )

    plan.add_split_k(tiling.splits, BOX, launch, adds_up=bool(tiling.together))
