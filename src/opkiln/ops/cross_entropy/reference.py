"""What cross_entropy is checked and timed with: the reference, its terms, cases and workloads."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Case, Terms, Workload
from opkiln.core.dtypes import widened
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape

IGNORED = -100
CHECKING_BYTES = 64  # for each logit; the terms are computed in place


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    if logits.dtype == torch.float64:
        logits = _without_ignored(logits, target, ignore_index)
    rows = logits.to(widened(logits.dtype)).reshape(target.numel(), logits.shape[-1])
    options: Any = {"ignore_index": ignore_index, "label_smoothing": smoothing}
    loss = F.cross_entropy(rows, target.flatten(), reduction=reduction, **options)
    return loss.view(target.shape) if reduction == "none" else loss


def through_liger(liger: Any, logits: Tensor, target: Tensor, *options: Any) -> Tensor:
    """Liger overwrites logits that need a gradient, so it is given a copy."""
    named = dict(zip(("ignore_index", "reduction", "label_smoothing"), options, strict=True))
    own = logits.clone() if logits.requires_grad else logits
    return liger.liger_cross_entropy(own, target, loss_dtype=widened(logits.dtype), **named)


def _without_ignored(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """An ignored row is never read, so its gradient is 0 even where PyTorch's would be NaN."""
    return logits.masked_fill((target == ignore_index)[..., None], 0)


def weights(target: Tensor, ignore_index: int, reduction: str) -> Tensor:
    counted = (target != ignore_index).double()
    return counted / counted.sum().clamp(min=1) if reduction == "mean" else counted


def terms(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> Terms:
    # The 1 is for the sum of exponentials, whose relative error is the logarithm's absolute one.
    losses = cross_entropy(logits, target, ignore_index, "none", smoothing)
    size = (1 + losses) * weights(target, ignore_index, reduction)
    if reduction == "none":
        return Terms(size, logits.shape[-1])
    return Terms(size.sum(), logits.shape[-1] + target.numel())


def gradient_terms(
    g: Tensor, logits: Tensor, target: Tensor, ignore_index: int, reduction: str, smoothing: float
) -> list[Terms]:
    classes = logits.shape[-1]
    p = torch.softmax(_without_ignored(logits, target, ignore_index), -1)
    # Rounding x - max costs a relative error in proportion to it, which is about -log(p).
    size = p.sub_(torch.xlogy(p, p), alpha=1 / 8).add_(smoothing / max(classes, 1))
    size += torch.arange(classes, device=target.device) == target[..., None]
    factor = g.abs() * weights(target, ignore_index, reduction)
    return [Terms(size.mul_(factor[..., None]), classes)]


def cost(backward: bool, logits: Tensor, target: Tensor, *_: Any) -> tuple[int, int]:
    """The backward pass is timed with the forward pass. Each reads the logits, and one writes."""
    return logits.nbytes * (3 if backward else 1) + target.nbytes, 4 * logits.numel()


def targets(samples: Samples, *shape: int, classes: int) -> Tensor:
    return samples.of(torch.int64).random(*shape) % classes


def _case(
    label: str, logits: Tensor, target: Tensor, reduction: str, smoothing: float = 0.0
) -> Case:
    label = f"{label}, {reduction}{', smoothed' * bool(smoothing)}"
    return Case(label, (logits, target, IGNORED, reduction, smoothing))


def cases(samples: Samples) -> Iterator[Case]:
    def drawn(*shape: int) -> tuple[Tensor, Tensor]:
        """The first two targets are the row's two ends, and one in seven is ignored."""
        target = targets(samples, math.prod(shape[:-1]), classes=shape[-1])
        target[:1], target[1:2], target[2::7] = 0, shape[-1] - 1, IGNORED
        return samples.random(*shape, scale=3.0), target.view(shape[:-1])

    for shape, reduction, smoothing in [
        ((0, 5), "sum", 0.0),
        ((0, 5), "mean", 0.0),
        ((7,), "none", 0.0),
        ((3, 1), "sum", 0.0),
        ((40, 96), "none", 0.0),
        ((1100, 10), "mean", 0.0),
        ((5, 1031), "mean", 0.1),
        ((4, 4096), "sum", 0.0),
        ((4, 50257), "none", 0.1),
    ]:
        yield _case(f"shape {shape}", *drawn(*shape), reduction, smoothing)
    target = drawn(4, 3, 96)[1].T
    for label, logits in samples.layouts(3, 4, 96):
        yield _case(label, logits, target, "mean")
    logits, target = drawn(40, 96)
    yield _case("all ignored", logits, torch.full_like(target, IGNORED), "mean")
    yield Case("a class is ignored", (logits, target % 3, 1, "mean", 0.0))
    yield _case("far from zero", logits + 1000, target, "none", 0.1)
    for length, smoothing in [(96, 0.0), (96, 0.1), (9001, 0.0)]:
        x, target = samples.random(8, length), torch.full((8,), length - 1, device=samples.device)
        x[0, :-3] = x[1, 1:-1:2] = x[2] = x[3, -1] = -math.inf
        x[4, 1], x[5, 0], x[6] = math.nan, math.inf, torch.finfo(samples.dtype).min
        x[7], target[7] = math.nan, IGNORED
        yield _case(f"masks and NaN in {length}", x, target, "none", smoothing)


def _arguments(samples: Samples, shape: Shape) -> tuple[Any, ...]:
    target = targets(samples, *shape[:-1], classes=shape[-1])
    return samples.random(*shape), target, IGNORED, "mean", 0.0


WORKLOADS = tuple(
    Workload(device, shape, dtype, _arguments, backward=way, checking_bytes=CHECKING_BYTES)
    for device, shape, dtype in [
        ("cuda", (8192, 128_256), torch.bfloat16),
        ("cuda", (8192, 50_257), torch.bfloat16),
        ("cuda", (8192, 32_000), torch.float32),
        ("cpu", (512, 50_257), torch.float32),
    ]
    for way in (False, True)
)
