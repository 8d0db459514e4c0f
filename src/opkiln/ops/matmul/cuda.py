"""The CUDA variants of matmul and linear, best first."""

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.plan import Launch, Struct, Work
from opkiln.core.registry import Call, Variant
from opkiln.core.tensors import ALIGNMENT
from opkiln.ops.matmul import hopper, tiling
from opkiln.ops.matmul.product import Product, few_rows, source
from opkiln.ops.matmul.staging import Staging, is_aligned

_NARROW = (torch.float16, torch.bfloat16)
_THREADS = 256
_LEAST_PER_SPLIT = 256


def _tiles(product: Product, height: int, width: int) -> int:
    m, n, _ = product.sizes
    return product.batch.count * ceil_div(m, height) * ceil_div(n, width)


def _thread_for_each(name: str, height: int, width: int, *parameters: int) -> Variant:
    def plan(call: Call) -> Work:
        product = Product.of(call)
        kind, argument = product.encode(product.index)
        kernel = source(f"{name}.cu", f"matmul_{name}", *parameters, kind)
        grid = (_tiles(product, height, width), 1, 1)
        return Work((Launch(kernel, (argument,), grid, (width, height, 1)),))

    return Variant(name, plan)


def _in_tiles(call: Call, staging: Staging, name: str, height: int, width: int, depth: int) -> Work:
    product = staging.product
    tiles = _tiles(product, height, width)
    layouts = product.a.runs_along_inner, product.b.runs_along_inner

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        kernel = source(f"{name}.cu", f"matmul_{name}", height, *layouts, kind)
        return Launch(kernel, (argument,), (tiles, splits, 1), (_THREADS, 1, 1))

    splits = min(2 * call.target.processors // tiles, product.sizes[2] // _LEAST_PER_SPLIT)
    return staging.work(splits, depth, launch)


def _registers(call: Call) -> Work:
    staging = Staging(call)
    product = staging.product
    fills = min(product.sizes[:2]) > 64 and _tiles(product, 128, 128) >= call.target.processors
    side = 128 if fills and product.dtype != torch.float64 else 64
    return _in_tiles(call, staging, "registers", side, side, 8)


def _mma(call: Call) -> Work:
    staging = Staging(call)
    staging.align_operands()
    return _in_tiles(call, staging, "mma", 32 if staging.product.sizes[0] <= 64 else 128, 128, 32)


def _skinny(call: Call) -> Work:
    staging = Staging(call)
    product = staging.product
    (m, n, k), along = product.sizes, product.b.runs_along_inner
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
        splits = min(4 * call.target.processors // _tiles(product, m, columns), k // 2048)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        name = "matmul_skinny_along" if along else "matmul_skinny_across"
        kernel = source("skinny.cu", name, power_of_two_from(m), lanes, width, kind)
        grid = (_tiles(product, m, columns), splits, 1)
        return Launch(kernel, (argument,), grid, (_THREADS, 1, 1))

    return staging.work(splits, _THREADS, launch)


def _skinny_suits(call: Call) -> bool:
    product = Product.of(call)
    # Across b's columns, tensor cores fed by the copy engine are faster even for one row.
    return product.dtype not in _NARROW or (product.sizes[0] == 1 and product.b.runs_along_inner)


VARIANTS = (
    Variant("skinny", _skinny, few_rows, _skinny_suits),
    Variant(
        "hopper",
        hopper.plan,
        needs=hopper.needs,
        dtypes=_NARROW,
        min_arch=90,
        max_arch=90,
        space=tiling.SPACE,
    ),
    Variant(
        "split",
        hopper.plan_split,
        hopper.needs,
        hopper.split_suits,
        dtypes=(torch.float32,),
        min_arch=90,
        max_arch=90,
    ),
    Variant("mma", _mma, dtypes=_NARROW, min_arch=80),
    Variant("registers", _registers),
    _thread_for_each("tiled", 16, 16, 16),
    _thread_for_each("naive", 8, 32),
)
