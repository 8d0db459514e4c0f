"""invert_colors and rgb_to_grayscale, for images with their channels last."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator, Terms
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense, dense_like
from opkiln.dispatch import call, declare
from opkiln.ops.common.pointwise import SHAPES, like_input, on_both, one_tensor


def invert_colors(
    image: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`255 - v` on the red, green and blue of a uint8 `(..., 4)` image. Alpha is kept."""
    return call(INVERT_COLORS, (image,), (), (), backend, variant, out)


def rgb_to_grayscale(
    image: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`0.299 R + 0.587 G + 0.114 B`, from a floating `(..., 3)` image to `(...)`."""
    return call(RGB_TO_GRAYSCALE, (image,), (), (), backend, variant, out)


def _check_channels(image: TensorInfo, names: str) -> None:
    if image.rank == 0 or image.shape[-1] != len(names):
        raise OpkilnError(
            f"the last dimension must hold the {len(names)} channels {names}, got shape "
            f"{image.shape}; for channels first, pass image.movedim(-3, -1)"
        )


def _infer_inverted(image: TensorInfo) -> TensorInfo:
    _check_channels(image, "RGBA")
    return like_input(image)


def _infer_gray(image: TensorInfo) -> TensorInfo:
    _check_channels(image, "RGB")
    plane = TensorInfo(image.shape[:-1], image.strides[:-1], image.dtype)
    return dense_like(plane.shape, plane.dtype, plane)


def _cases(channels: int) -> Callable[[Samples], Iterator[Case]]:
    def cases(samples: Samples) -> Iterator[Case]:
        for shape in SHAPES:
            yield Case(f"shape {shape}", (samples.random(*shape, channels),))
        for label, image in samples.layouts(5, 24, channels):
            yield Case(label, (image,))
        yield Case("cropped", (samples.random(9, 40, channels)[1:, 8:32],))

    return cases


def _gray(image: Tensor) -> Tensor:
    return 0.299 * image[..., 0] + 0.587 * image[..., 1] + 0.114 * image[..., 2]


INVERT_COLORS = declare(
    Operator(
        "invert_colors",
        "(Tensor image) -> Tensor",
        _infer_inverted,
        dtypes=(torch.uint8,),
        reference=lambda image: torch.cat([255 - image[..., :3], image[..., 3:]], -1),
        in_place=True,
        cases=_cases(4),
        workloads=on_both(one_tensor(), (8192, 8192, 4), torch.uint8, (512, 512, 4), torch.uint8),
        batching=Batching(),
    ),
    __name__,
)
RGB_TO_GRAYSCALE = declare(
    Operator(
        "rgb_to_grayscale",
        "(Tensor image) -> Tensor",
        _infer_gray,
        reference=_gray,
        terms=lambda image: Terms(_gray(image.abs()), 3),
        gradient=Gradient(lambda b: [b.run(RGB_TO_GRAYSCALE_GRAD, *b.grads)]),
        flops_per_element=2,
        cases=_cases(3),
        workloads=on_both(one_tensor(), (8192, 8192, 3), cpu_shape=(512, 512, 3)),
        batching=Batching(),
    ),
    __name__,
)
RGB_TO_GRAYSCALE_GRAD: Operator = declare(
    Operator(
        "rgb_to_grayscale_grad",
        "(Tensor grad) -> Tensor",
        lambda grad: dense((*grad.shape, 3), grad.dtype),
        batching=Batching(),
    ),
    __name__,
)
