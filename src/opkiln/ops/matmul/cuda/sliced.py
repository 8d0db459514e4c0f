"""The launch of sliced.cu: its tile, and how many warps share k."""

import torch

from opkiln.backends.cuda.limits import WARP, has_weak_tensor_cores
from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.product import Product, has_whole_vectors

SPACE = {"height": (8, 16, 32), "width": (8, 16, 32), "warps": (2, 4, 8, 16), "splits": (1, 2, 4)}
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
    """This has the least latency of all, but reads b again for every 32 rows of a."""
    product = Product.of(call)
    (m, n, k), matrices = product.sizes, product.batch.count
    if call.target.arch != 90 or has_weak_tensor_cores(call.target):
        # Without bf16x3, the rival in float32 uses no tensor cores.
        is_small = m <= 32 or matrices * m * n * k < 2**27
        return is_small if product.dtype == torch.float32 else m <= 16
    reads_of_b = matrices * ceil_div(m, 16) * n * k
    if product.dtype == torch.float32:
        return reads_of_b < (2**24 if m <= 8 else 2**22)
    return k <= 5120 and reads_of_b < (2**23 if m <= 8 else 2**21) and m <= 64 and matrices == 1


def plan(plan: GemmBuilder) -> None:
    product, sms = plan.product, plan.call.target.processors
    m, _, k = product.sizes
    height = 8 if m <= 8 else 16 if m <= 16 or product.tiles(32, 16) < sms else 32
    height = plan.choice("height", height)
    width = next((each for each in (32, 16) if 4 * product.tiles(height, each) >= 3 * sms), 8)
    width = plan.choice("width", width)
    steps = 4 if (height + width) // 8 * 4 <= _VECTORS_IN_FLIGHT else 2
    depth, tiles = steps * _STEP_BYTES // product.dtype.itemsize, plan.tile(height, width)
    most_warps = 8 if height * (width | 8) > 768 else 16  # Their shares must fit in 48 KB.
    warps = min(power_of_two_from(ceil_div(k, depth)), max(4, power_of_two_from(8 * sms // tiles)))
    warps = min(plan.choice("warps", int(warps)), most_warps)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        parameters = (height, width, steps, most_warps, *_are_dense(product), kind)
        source = sources_beside(__file__)("sliced.cu", "matmul_sliced", *parameters)
        return Launch(source, (argument,), (tiles, splits, 1), (warps * WARP, 1, 1), early=True)

    splits = min(sms // tiles, k // (4 * warps * depth))
    plan.add_split_k(plan.choice("splits", splits), depth, launch)
