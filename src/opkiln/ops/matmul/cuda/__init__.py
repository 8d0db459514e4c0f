"""The CUDA variants of matmul and linear, best first."""

from typing import Any

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.plan import Launch, Struct, Work
from opkiln.core.registry import Variant
from opkiln.core.tensors import ALIGNMENT
from opkiln.dispatch import register
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.cuda import hopper, tiling
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.product import Product, few_rows, is_aligned

_source = sources_beside(__file__)
_16_BITS = (torch.float16, torch.bfloat16)
_THREADS = 256
_LEAST_PER_SPLIT = 256


def _tiles(product: Product, height: int, width: int) -> int:
    m, n, _ = product.sizes
    return product.batch.count * ceil_div(m, height) * ceil_div(n, width)


def _thread_for_each(name: str, height: int, width: int, *parameters: int) -> Variant:
    def plan(call: Call) -> Work:
        product = Product.of(call)
        kind, argument = product.encode(product.index)
        kernel = _source(f"{name}.cu", f"matmul_{name}", *parameters, kind)
        grid = (_tiles(product, height, width), 1, 1)
        return Work((Launch(kernel, (argument,), grid, (width, height, 1)),))

    return Variant(name, plan)


def _in_tiles(plan: GemmBuilder, name: str, height: int, width: int, depth: int) -> None:
    product = plan.product
    tiles = _tiles(product, height, width)
    layouts = product.a.is_k_major, product.b.is_k_major

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        kernel = _source(f"{name}.cu", f"matmul_{name}", height, *layouts, kind)
        return Launch(kernel, (argument,), (tiles, splits, 1), (_THREADS, 1, 1))

    splits = min(2 * plan.call.target.processors // tiles, product.sizes[2] // _LEAST_PER_SPLIT)
    plan.add_split_k(splits, depth, launch)


def _registers(plan: GemmBuilder) -> None:
    product = plan.product
    fills = min(product.sizes[:2]) > 64 and _tiles(product, 128, 128) >= plan.call.target.processors
    side = 128 if fills and product.dtype != torch.float64 else 64
    _in_tiles(plan, "registers", side, side, 8)


def _mma(plan: GemmBuilder) -> None:
    plan.align_operands()
    _in_tiles(plan, "mma", 32 if plan.product.sizes[0] <= 64 else 128, 128, 32)


def _skinny(plan: GemmBuilder) -> None:
    product = plan.product
    (m, n, k), along = product.sizes, product.b.is_k_major
    width = ALIGNMENT // product.dtype.itemsize
    aligned = is_aligned(product.b, along) and (not along or is_aligned(product.a, True))
    width = width if aligned and (k if along else n) % width == 0 else 1
    if along:
        lanes = min(_THREADS, max(8, power_of_two_from(ceil_div(k, 4 * width))))
        columns, splits = _THREADS // lanes, 1
    else:
        lanes = 8 if width > 1 else 32
        columns = lanes * width
        # A second launch pays only where a block would otherwise loop for long.
        splits = min(4 * plan.call.target.processors // _tiles(product, m, columns), k // 2048)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        name = "matmul_skinny_along" if along else "matmul_skinny_across"
        kernel = _source("skinny.cu", name, power_of_two_from(m), lanes, width, kind)
        grid = (_tiles(product, m, columns), splits, 1)
        return Launch(kernel, (argument,), grid, (_THREADS, 1, 1))

    plan.add_split_k(splits, _THREADS, launch)


def _skinny_suits(call: Call) -> bool:
    product = Product.of(call)
    # Across b's columns, tensor cores fed by TMA are faster even for one row.
    return product.dtype not in _16_BITS or (product.sizes[0] == 1 and product.b.is_k_major)


_planner = GemmBuilder.planner
_ON_HOPPER: dict[str, Any] = {"needs": hopper.needs, "min_arch": 90, "max_arch": 90}
_VARIANTS = [
    Variant("skinny", _planner(_skinny), few_rows, _skinny_suits),
    Variant("hopper", _planner(hopper.hopper), dtypes=_16_BITS, space=tiling.SPACE, **_ON_HOPPER),
    Variant(
        "bf16x3",
        _planner(hopper.bf16x3),
        suits=hopper.bf16x3_suits,
        dtypes=(torch.float32,),
        **_ON_HOPPER,
    ),
    Variant("wgmma", _planner(hopper.wgmma), dtypes=_16_BITS, **_ON_HOPPER),
    Variant("mma", _planner(_mma), dtypes=_16_BITS, min_arch=80),
    Variant("registers", _planner(_registers)),
    _thread_for_each("tiled", 16, 16, 16),
    _thread_for_each("naive", 8, 32),
]
register(MATMUL, LINEAR, cuda=_VARIANTS)
