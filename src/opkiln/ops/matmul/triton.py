"""The Triton variant of matmul and linear."""

import torch

from opkiln.backends.indexing import ceil_div, power_of_two_from
from opkiln.backends.triton.pointwise import elementwise
from opkiln.backends.triton.steps import Steps, functions_beside, variant
from opkiln.core.registry import register_named
from opkiln.core.tensors import broadcast_strides
from opkiln.ops.matmul.product import Product

_kernel = functions_beside(__file__)
_SPACE = {
    "height": (32, 64, 128, 256),
    "width": (32, 64, 128, 256),
    "depth": (32, 64, 128),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5),
}


def _plan(steps: Steps) -> None:
    p, target = Product.of(steps.call), steps.call.target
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
        bias={"data": steps.pointer(2), "step": broadcast_strides(p.bias, (n,))[0]}
        if p.bias
        else (),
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
register_named("matmul", triton=[_TILED])
register_named("linear", triton=[_TILED])
register_named("linear_grad", triton=elementwise(_kernel("gelu_grad")))
