"""The launch of sliced.cu: its tile, and how many warps share k."""

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.product import Product, has_whole_vectors

SPACE = {"height": (8, 16, 32), "width": (8, 16, 32), "warps": (2, 4, 8, 16), "splits": (1, 2, 4)}
_WARP = 32
_STEP_BYTES = 64  # of each line
_VECTORS_IN_FLIGHT = 16  # for each thread


def _are_dense(product: Product) -> tuple[bool, bool]:
    return has_whole_vectors(product.a, True), has_whole_vectors(product.b, True)


def needs(call: Call) -> str | None:
    product = Product.of(call)
    if product.dtype == torch.float32 or all(_are_dense(product)):
        return None
    return "float32, or rows along k that start and end on 16 bytes"


def suits(call: Call) -> bool:
    product = Product.of(call)
    m, _, k = product.sizes
    if product.dtype == torch.float32:
        return m <= 32 or product.c.info.numel * k < 2**27
    return m <= 16


def plan(plan: GemmBuilder) -> None:
    product, sms = plan.product, plan.call.target.processors
    m, _, k = product.sizes
    height = plan.choice("height", 8 if m <= 8 else 16 if m <= 16 else 32)
    width = next((each for each in (32, 16) if product.tiles(height, each) >= 2 * sms), 8)
    width = plan.choice("width", width)
    steps = 4 if (height + width) // 8 * 4 <= _VECTORS_IN_FLIGHT else 2
    depth, tiles = steps * _STEP_BYTES // product.dtype.itemsize, product.tiles(height, width)
    most_warps = 8 if height * (width | 8) > 768 else 16  # Their shares must fit in 48 KB.
    warps = min(power_of_two_from(ceil_div(k, depth)), max(4, power_of_two_from(16 * sms // tiles)))
    warps = min(plan.choice("warps", int(warps)), most_warps)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        parameters = (height, width, steps, most_warps, *_are_dense(product), kind)
        source = sources_beside(__file__)("sliced.cu", "matmul_sliced", *parameters)
        return Launch(source, (argument,), (tiles, splits, 1), (warps * _WARP, 1, 1), early=True)

    splits = min(sms // tiles, k // (4 * warps * depth))
    plan.add_split_k(plan.choice("splits", splits), depth, launch)
