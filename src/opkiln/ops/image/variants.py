"""The variants of invert_colors and rgb_to_grayscale."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from opkiln.backends.bang import pointwise as bang
from opkiln.backends.pointwise import Loop, operands
from opkiln.backends.triton import pointwise as triton
from opkiln.backends.triton.steps import functions_beside
from opkiln.core.call import Call
from opkiln.core.dtypes import cpp_type
from opkiln.dispatch import register
from opkiln.ops.common.pointwise_variants import cpp_variants
from opkiln.ops.image import INVERT_COLORS, RGB_TO_GRAYSCALE, RGB_TO_GRAYSCALE_GRAD

_FUNCTORS, _BANG = map(Path(__file__).with_name, ("image.h", "image.mlu"))
_formula = functions_beside(__file__)


def _pixel_loop(functor: str) -> Callable[[Call], Loop]:
    """`functor` may mention {T}. The tensors of the higher rank are the ones with channels."""

    def describe(call: Call) -> Loop:
        image = max(call.tensors, key=lambda info: info.rank)
        views = [
            view.with_last_as_channels() if view.info.rank == image.rank else view
            for view in operands(call)
        ]
        return Loop(_FUNCTORS, functor.format(T=cpp_type(image.dtype)), image.shape[:-1], views)

    return describe


_inverted, _gray, _gray_grad = map(
    _pixel_loop, ("InvertColors", "Grayscale<{T}>", "GrayscaleGrad<{T}>")
)


def _three_planes(call: Call) -> Loop:
    loop = _gray(call)
    gray, rgb = loop.operands
    planes = (replace(rgb, start=i * rgb.channel_stride, channels=1) for i in range(3))
    return replace(loop, operands=[gray, *planes])


register(
    INVERT_COLORS,
    **cpp_variants(_inverted),
    triton=triton.over(_inverted, _formula("invert_colors")),
    bang=[bang.over(_inverted, _BANG, bits=True)],
)
register(
    RGB_TO_GRAYSCALE,
    **cpp_variants(_gray),
    triton=triton.over(_three_planes, _formula("grayscale")),
    bang=[bang.over(_gray, _BANG)],
)
register(
    RGB_TO_GRAYSCALE_GRAD,
    **cpp_variants(_gray_grad),
    triton=triton.over(_gray_grad, _formula("grayscale_grad")),
    bang=[bang.over(_gray_grad, _BANG)],
)
