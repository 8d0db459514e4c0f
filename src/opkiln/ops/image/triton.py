"""The Triton variants of invert_colors and rgb_to_grayscale."""

from dataclasses import replace

from opkiln.backends.pointwise import Loop
from opkiln.backends.triton.pointwise import over
from opkiln.backends.triton.steps import functions_beside
from opkiln.core.registry import Call, register_named
from opkiln.ops.image import pixel_loop

_formula, _pixels = functions_beside(__file__), pixel_loop("")


def _three_planes(call: Call) -> Loop:
    loop = _pixels(call)
    gray, rgb = loop.operands
    planes = (replace(rgb, start=i * rgb.channel_stride, channels=1) for i in range(3))
    return replace(loop, operands=[gray, *planes])


register_named("invert_colors", triton=over(_pixels, _formula("invert_colors")))
register_named("rgb_to_grayscale", triton=over(_three_planes, _formula("grayscale")))
register_named("rgb_to_grayscale_grad", triton=over(_pixels, _formula("grayscale_grad")))
