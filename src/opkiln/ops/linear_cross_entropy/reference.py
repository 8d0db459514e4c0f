"""What linear_cross_entropy is checked and timed with: reference, terms, cases and workloads."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Case, Terms, Workload
from opkiln.core.dtypes import widened
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape
from opkiln.ops.cross_entropy import reference as plain
from opkiln.ops.cross_entropy.reference import IGNORED


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    return plain.cross_entropy(F.linear(x, weight, bias), target, *options)


def through_liger(
    liger: Any, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any
) -> Tensor:
    """Liger is asked to sum the weight's gradient in float32, which by default it does not."""
    named = dict(zip(("ignore_index", "reduction", "label_smoothing"), options, strict=True))
    wide = widened(x.dtype)
    loss = liger.liger_fused_linear_cross_entropy(
        x, weight, target, bias, accum_dtype=wide, **named
    )
    return loss.to(wide)


def _size(x: Tensor) -> Tensor:
    """An infinity or a NaN counts for nothing, so that it spoils no other element's bound."""
    return x.abs().nan_to_num_(0, 0)


def _sizes_of_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(_size(x), _size(weight), None if bias is None else _size(bias))


def _distribution(target: Tensor, classes: int, smoothing: float) -> Tensor:
    is_target = torch.arange(classes, device=target.device) == target[..., None]
    return is_target.double().add_(smoothing / max(classes, 1))


def terms(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any) -> Terms:
    """An error in a logit moves the loss by at most p + q times as much."""
    ignore_index, reduction, smoothing = options
    logits = F.linear(x, weight, bias)
    own = plain.terms(logits, target, *options)
    pull = logits.softmax(-1).nan_to_num_().add_(_distribution(target, len(weight), smoothing))
    pull *= plain.weights(target, ignore_index, reduction)[..., None]
    dim = -1 if reduction == "none" else None
    size = _sizes_of_logits(x, weight, bias).mul_(pull).sum(dim)
    rounded = _size(logits).mul_(pull).sum(dim) / 4

    def stored(dtype: torch.dtype) -> Tensor:
        """The logits are rounded to the inputs' dtype, which may be coarser than the loss's."""
        return rounded * (torch.finfo(dtype).eps / torch.finfo(widened(dtype)).eps)

    return Terms(own.size + size, own.number + x.shape[-1], stored)


def gradient_terms(
    g: Tensor, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, *options: Any
) -> list[Terms]:
    ignore_index, reduction, smoothing = options
    logits = F.linear(x, weight, bias)
    p = logits.softmax(-1).nan_to_num_()
    factor = g.abs() * plain.weights(target, ignore_index, reduction)

    def of_d(errors: Tensor, roundings: int) -> Tensor:
        """Errors e in the logits move p by p (e - sum(p e)). And d = p - q is itself rounded."""
        errors.add_((p * errors).sum(-1, keepdim=True)).add_(roundings).mul_(p)
        errors.add_(_distribution(target, len(weight), smoothing), alpha=roundings)
        return errors.mul_(factor[..., None]).reshape(target.numel(), len(weight))

    # These are rounded to the tensors' dtype: d, each chunk's product, and the unscaled sum.
    rounded = of_d(logits.abs_().nan_to_num_(0, 0), 3).div_(4)
    size = of_d(_sizes_of_logits(x, weight, bias), 1)
    rows = _size(x).reshape(target.numel(), x.shape[-1])

    def through(product: Callable[[Tensor], Tensor]) -> Terms:
        """In float16, d may be subnormal. It is then rounded as the smallest normal number is."""
        number = sum(weight.shape) + len(rows)
        return Terms(product(size), number, lambda t: product(rounded + torch.finfo(t).tiny / 4))

    found = [through(lambda d: (d @ _size(weight)).view(x.shape)), through(lambda d: d.T @ rows)]
    return found if bias is None else [*found, through(lambda d: d.sum(0))]


def cost(backward: bool, x: Tensor, weight: Tensor, target: Tensor, *_: Any) -> tuple[int, int]:
    """The backward pass is timed with the forward pass, so it counts three products."""
    nbytes = (x.nbytes + weight.nbytes) * (1 + backward) + target.nbytes
    return nbytes, 2 * x.numel() * len(weight) * (3 if backward else 1)


def scratch_allowance(x: Tensor, weight: Tensor, *_: Any) -> int:
    """Allow for a chunk's logits and two terms of the sum. float32 splits an operand too."""
    logits = 8192 * len(weight)
    return logits + (2 if x.itemsize == 2 else 4) * (weight.nbytes + x.nbytes)


def _layer(samples: Samples, x: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    weight = samples.random(classes, x.shape[-1], scale=max(x.shape[-1], 1) ** -0.5)
    return x, weight, plain.targets(samples, *x.shape[:-1], classes=classes)


def cases(samples: Samples) -> Iterator[Case]:
    def case(label: str, x: Tensor, classes: int, has_bias: bool, *options: Any) -> Case:
        x, weight, target = _layer(samples, x, classes)
        target.view(-1)[2::7] = IGNORED
        bias = samples.random(classes) if has_bias else None
        return Case(f"{label}, {options[0]}", (x, weight, target, bias, IGNORED, *options))

    for reduction in ("sum", "mean"):
        yield case("no rows", samples.random(0, 8), 5, True, reduction, 0.0)
    yield case("only the bias", samples.random(9, 0), 5, True, "sum", 0.0)
    yield case("one row", samples.random(24), 40, False, "none", 0.0)
    yield case("a bias", samples.random(3, 16, 32), 96, True, "none", 0.0)
    yield case("no bias", samples.random(48, 32), 96, False, "mean", 0.0)
    yield case("odd sizes, smoothed", samples.random(13, 35), 1031, True, "mean", 0.1)
    for label, x in samples.layouts(3, 4, 32):
        yield case(label, x, 96, False, "sum", 0.0)
    x, weight, target = _layer(samples, samples.random(4, 13, 32), 96)
    shifted = x[:, :-1], weight.T.contiguous().T, target[:, 1:], None
    yield Case("shifted targets, and a transposed weight", (*shifted, IGNORED, "none", 0.0))
    yield Case("all ignored", (x, weight, torch.zeros_like(target), None, 0, "mean", 0.0))
    bias = samples.random(96).index_fill_(0, torch.arange(90, 96, device=x.device), -1e4)
    yield Case("classes that a bias hides", (x, weight, target % 90, bias, IGNORED, "sum", 0.0))


def _sizes(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise OpkilnError(f"the shape is rows x width x classes, got {len(shape)} sizes")
    return shape


def _arguments(samples: Samples, shape: Shape) -> tuple[Any, ...]:
    rows, width, classes = _sizes(shape)
    return *_layer(samples, samples.random(rows, width), classes), None, IGNORED, "mean", 0.0


def _workload(device: str, shape: Shape, dtype: torch.dtype, backward: bool = True) -> Workload:
    def elements(shape: Shape) -> int:
        return math.prod(sorted(_sizes(shape))[1:])

    return Workload(device, shape, dtype, _arguments, "", backward, elements, plain.CHECKING_BYTES)


WORKLOADS = (
    _workload("cuda", (8192, 2048, 128_256), torch.bfloat16, backward=False),
    _workload("cuda", (8192, 2048, 128_256), torch.bfloat16),
    _workload("cuda", (8192, 768, 50_257), torch.bfloat16),
    _workload("cuda", (8192, 768, 50_257), torch.float32),
    _workload("cpu", (1024, 256, 32_000), torch.float32),
)
