"""The launches of bf16x3.cu: which side is split beforehand, and the tile."""

from dataclasses import replace

from opkiln.backends.cuda.limits import WARPGROUP, has_weak_tensor_cores
from opkiln.backends.cuda.tensor_maps import BOX_ROW_BYTES, tma_tensor
from opkiln.backends.indexing import Index, Space
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct
from opkiln.core.tensors import TensorInfo
from opkiln.ops.matmul.cuda.hopper import (
    BIAS_BYTES,
    BOX_BYTES,
    schedule,
    stages_and_bytes,
)
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.cuda.tiling import BOX, FLOAT32_WIDTHS, quickest_in_float32
from opkiln.ops.matmul.product import Matrices, Product

SPACE = {
    "groups": (1, 2),
    "width": FLOAT32_WIDTHS,
    "splits": (1, 2, 3, 4, 6, 8),
    "transposed": (0, 1),
}


def suits(call: Call) -> bool:
    product = Product.of(call)
    is_large = product.sizes[2] >= 32 and product.c.info.numel * product.sizes[2] >= 2**24
    return is_large and not has_weak_tensor_cores(call.target)


def _parts(plan: GemmBuilder, x: Matrices) -> Matrices:
    """Split an operand, and return it with one more dimension: that of its three parts."""
    first = plan.split_in_three(x)
    *batch, outer, inner = first.info.shape
    *steps, outer_step, inner_step = first.info.strides
    between = outer * outer_step if x.is_k_major else inner * inner_step
    shape, strides = (*batch, 3, outer, inner), (*steps, between, *first.steps)
    return Matrices(first.slot, TensorInfo(shape, strides, first.info.dtype))


def plan(plan: GemmBuilder) -> None:
    call, sms = plan.call, plan.call.target.processors
    tiling = quickest_in_float32(plan.product, call.target)._replace(**call.tuned)
    product = plan.product.transposed() if tiling.transposed else plan.product
    plan.product = product = replace(product, a=plan.aligned(product.a))
    a, b, c, k_major = product.a, _parts(plan, product.b), product.c.info, product.b.is_k_major
    index = Index.covering([c, b.info])
    of_a = tma_tensor(a.slot, a.info, product.index, a.is_k_major)
    of_b = tma_tensor(b.slot, b.info, index, k_major, tiling.width if k_major else BOX)
    # The kernel numbers matrices as `product.batch` does, which is in the order of c.
    parts_type, parts = Space.of(c.shape[:-2], c.strides[:-2], b.info.strides[:-3]).encode(index)
    stage_bytes = 2 * tiling.groups * BOX_BYTES + 3 * tiling.rows_of_b(k_major) * BOX_ROW_BYTES
    stages, shared_bytes = stages_and_bytes(call, stage_bytes, tiling.groups * BIAS_BYTES)
    tiles = plan.tile(BOX * tiling.groups, tiling.width, 16)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        shape = (tiling.groups, tiling.width, stages, a.is_k_major, k_major, parts_type, kind)
        return Launch(
            sources_beside(__file__)("bf16x3.cu", "matmul_bf16x3", shared_bytes, *shape),
            (of_a, of_b, argument, parts, schedule(tiles, splits)),
            grid=(min(tiles * splits, sms), 1, 1),
            block=((tiling.groups + 1) * WARPGROUP, 1, 1),
            shared_bytes=shared_bytes,
            early=True,
        )

    plan.add_split_k(tiling.splits, BOX, launch)
