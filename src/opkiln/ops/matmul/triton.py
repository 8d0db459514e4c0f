"""The Triton variant of matmul and linear."""

from dataclasses import replace

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.pointwise import Operand, moving
from opkiln.backends.triton.pointwise import copy
from opkiln.backends.triton.steps import TritonSteps, functions_beside, variant
from opkiln.core.tensors import TensorInfo, broadcast_strides, dense
from opkiln.dispatch import register
from opkiln.ops.matmul import LINEAR, MATMUL
from opkiln.ops.matmul.product import Matrices, Product, distinct_shape, is_aligned
from opkiln.ops.transpose.matrices import is_worth_tiling
from opkiln.ops.transpose.triton import copy_in_tiles

_kernel = functions_beside(__file__)
_LEAST_TO_PACK, _VECTOR = 256, 8
_SPACE = {
    "height": (32, 64, 128, 256),
    "width": (32, 64, 128, 256),
    "depth": (32, 64, 128),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5),
}


def _packed(steps: TritonSteps, x: Matrices, k: int) -> Matrices:
    """Make a copy whose rows run along the inner dimension, with zeros to make them k long."""
    shape, dtype = distinct_shape(x.info), x.info.dtype
    room = dense((*shape[:-1], k), dtype)
    slot = steps.scratch(room.numel, dtype).slot
    if k > shape[-1]:
        steps.zero(slot)
    views = (
        Operand(slot, room, True, "", room.strides),
        Operand(x.slot, x.info, False, "", x.info.strides),
    )
    loop = moving(shape, *views)
    (copy_in_tiles if is_worth_tiling(loop) else copy)(steps, loop)
    whole = (*x.info.shape[:-1], k)
    return Matrices(slot, TensorInfo(whole, broadcast_strides(room, whole), dtype))


def _for_tensor_cores(steps: TritonSteps, p: Product) -> Product:
    """Triton pipelines only whole, aligned vectors, and float32 only along the inner dimension."""
    m, n, k = p.sizes
    if min(m, n, k) < _LEAST_TO_PACK:
        return p

    def is_ready(x: Matrices) -> bool:
        whole = k % _VECTOR == 0 and (x.is_k_major or x.info.shape[-2] % _VECTOR == 0)
        return whole and is_aligned(x, x.is_k_major or p.dtype == torch.float32)

    a, b = (
        x if is_ready(x) else _packed(steps, x, ceil_div(k, _VECTOR) * _VECTOR) for x in (p.a, p.b)
    )
    return replace(p, a=a, b=b)


def _plan(steps: TritonSteps) -> None:
    p, target = _for_tensor_cores(steps, Product.of(steps.call)), steps.call.target
    (m, n, k), is_narrow = p.sizes, p.dtype.itemsize == 2
    height = min(128, max(16, power_of_two_from(m)))
    width = min(
        256 if is_narrow and target.arch == 90 else 128 if is_narrow else 64,
        max(16, power_of_two_from(n)),
    )
    while (
        width > 32 and p.batch.count * ceil_div(m, height) * ceil_div(n, width) < target.processors
    ):
        width //= 2
    height, width = steps.choice("height", height), steps.choice("width", width)
    depth = steps.choice("depth", 64 if is_narrow else 32)
    c, a, b = (
        steps.tensor(x.slot, p.batch, at, outer=x.steps[0], inner=x.steps[1])
        for at, x in enumerate((p.c, p.a, p.b))
    )
    steps.launch(
        _kernel("matmul"),
        p.batch.count * ceil_div(m, height) * ceil_div(n, width),
        steps.choice("warps", 8 if height * width >= 128 * 128 else 4),
        steps.choice("stages", 3),
        c=c,
        a=a,
        b=b,
        bias={"data": steps.pointer(p.bias.slot), "step": p.bias.step} if p.bias else (),
        m=m,
        n=n,
        k=k,
        ACTIVATION=p.activation or "",
        WHOLE_STEPS=k % depth == 0,
        HEIGHT=height,
        WIDTH=width,
        DEPTH=depth,
    )


_TILED = variant(
    "tiled", _plan, dtypes=(torch.float32, torch.float16, torch.bfloat16), space=_SPACE
)
register(MATMUL, LINEAR, triton=[_TILED])
