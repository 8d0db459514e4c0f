"""The CUDA variants of matmul and linear, best first."""

from functools import partial
from typing import Any

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.core.builder import sources_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import HALVES
from opkiln.core.plan import Launch, Struct, Work
from opkiln.core.registry import Variant, select
from opkiln.core.tensors import ALIGNMENT
from opkiln.dispatch import register
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.cuda import bf16x3, hopper, mma, sliced, tiling
from opkiln.ops.matmul.cuda.staging import GemmBuilder
from opkiln.ops.matmul.product import Product, few_rows, is_aligned

_source = sources_beside(__file__)
_THREADS = 256


def _thread_for_each(name: str, height: int, width: int, *parameters: int) -> Variant:
    def plan(call: Call) -> Work:
        product = Product.of(call).tiled(height, width)
        kind, argument = product.encode(product.index)
        kernel = _source(f"{name}.cu", f"matmul_{name}", *parameters, kind)
        grid = (product.tiles(height, width), 1, 1)
        return Work((Launch(kernel, (argument,), grid, (width, height, 1)),))

    return Variant(name, plan)


def _registers(plan: GemmBuilder) -> None:
    product, sms = plan.product, plan.call.target.processors
    fills = min(product.sizes[:2]) > 64 and product.tiles(128, 128) >= sms
    side = 128 if fills and product.dtype != torch.float64 else 64
    tiles, layouts = plan.tile(side, side), (product.a.is_k_major, product.b.is_k_major)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        kernel = _source("registers.cu", "matmul_registers", side, *layouts, kind)
        return Launch(kernel, (argument,), (tiles, splits, 1), (_THREADS, 1, 1))

    plan.add_split_k(plan.splits_to_fill(tiles), 8, launch)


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
        splits = min(4 * plan.call.target.processors // product.tiles(m, columns), k // 2048)
    tiles = plan.tile(m, columns)

    def launch(kind: str, argument: Struct, splits: int) -> Launch:
        name = "matmul_skinny_along" if along else "matmul_skinny_across"
        kernel = _source("skinny.cu", name, power_of_two_from(m), lanes, width, kind)
        grid = (tiles, splits, 1)
        return Launch(kernel, (argument,), grid, (_THREADS, 1, 1))

    plan.add_split_k(splits, _THREADS, launch)


def _skinny_suits(call: Call) -> bool:
    product = Product.of(call)
    # In 16 bits, tensor cores are faster even for one row, unless b must be repacked for them.
    reads_in_place = call.target.arch >= 80 and is_aligned(product.b, product.b.is_k_major)
    return product.dtype not in HALVES or not reads_in_place


_planner = GemmBuilder.planner
_ON_HOPPER: dict[str, Any] = {"min_arch": 90, "max_arch": 90}
_VARIANTS = [
    Variant("skinny", _planner(_skinny), few_rows, _skinny_suits),
    Variant(
        "sliced",
        _planner(sliced.plan),
        sliced.needs,
        sliced.suits,
        dtypes=(*HALVES, torch.float32),
        min_arch=80,
        space=sliced.SPACE,
    ),
    Variant(
        "mma_staged",
        _planner(mma.staged),
        mma.needs_staged,
        mma.staged_suits,
        dtypes=HALVES,
        space=mma.STAGED_SPACE,
    ),
    Variant(
        "hopper",
        _planner(hopper.hopper),
        hopper.needs,
        dtypes=HALVES,
        space=tiling.SPACE,
        **_ON_HOPPER,
    ),
    Variant(
        "bf16x3",
        _planner(bf16x3.plan),
        hopper.needs_sizes,
        bf16x3.suits,
        dtypes=(torch.float32,),
        space=bf16x3.SPACE,
        **_ON_HOPPER,
    ),
    Variant("wgmma", _planner(hopper.wgmma), hopper.needs_sizes, dtypes=HALVES, **_ON_HOPPER),
    Variant("mma", _planner(mma.pipelined), mma.needs, dtypes=HALVES, min_arch=80, space=mma.SPACE),
    Variant("registers", _planner(_registers)),
    _thread_for_each("tiled", 16, 16, 16),
    _thread_for_each("naive", 8, 32),
]
register(MATMUL, LINEAR, cuda=_VARIANTS)


def _is_for_hopper(call: Call) -> bool:
    is_work = call.target.backend == "cuda" and call.tensor("out").numel > 0
    return is_work and select(MATMUL, call, None).name == "hopper"


def adding(call: Call) -> Work | None:
    """Plan `out += a @ b` for a call of matmul, or return None if that would take another pass."""
    if _is_for_hopper(call) and hopper.can_add(call):
        return _planner(partial(hopper.hopper, adds=True))(call)
    return None


def widening(call: Call) -> Work | None:
    """Plan a 16-bit matmul with a dense float32 result, or return None if no kernel has one."""
    return _planner(hopper.hopper)(call) if _is_for_hopper(call) else None
