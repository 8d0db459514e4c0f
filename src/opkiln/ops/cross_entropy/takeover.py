"""When `cross_entropy` replaces PyTorch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.tensors import TensorInfo
from opkiln.dispatch.subclasses import is_plain
from opkiln.ops.common.takeover import GPU_BOUND, NO_FASTER, Request, Situation, Takeover, power
from opkiln.ops.copy import copy
from opkiln.ops.cross_entropy import CROSS_ENTROPY, cross_entropy, with_padded_rows

_LEAST, _FEWEST_CLASSES = 2**20, 1024


def why_not_options(weight: Any, legacy: tuple[Any, Any]) -> str | None:
    if weight is not None:
        return "it weighs the classes"
    return None if legacy == (None, None) else "it uses size_average or reduce"


def _why_not(at: Situation, logits: TensorInfo, target: TensorInfo, *rest: Any) -> str | None:
    if logits.rank != 2 or target.dtype != torch.int64:
        return "it needs a matrix of logits, and class indices"
    if reason := why_not_options(rest[0], rest[2]):
        return reason
    CROSS_ENTROPY.infer(logits, target, *rest[3:])
    if logits.shape[-1] < _FEWEST_CLASSES or (at.is_compiled and at.on_cpu):
        return NO_FASTER
    return at.by_size(logits, _LEAST)


def in_pytorchs_dtype(loss: Tensor, like: Tensor, widens: bool) -> Tensor:
    """Our loss is float32. PyTorch's is so only under autocast, or if the logits were widened."""
    return loss if widens or torch.is_autocast_enabled(like.device.type) else loss.to(like.dtype)


class _Copy(torch.autograd.Function):
    """Its rows are padded, and so will be those of the gradient, for the head's products."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        strides = with_padded_rows(TensorInfo.of(logits)).strides
        return copy(logits.detach(), out=logits.new_empty_strided(logits.shape, strides))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


def _run(logits: Tensor, target: Tensor, *rest: Any) -> Tensor:
    _, widens, _, ignored, reduction, smoothing = rest
    # PyTorch does not save the logits, so the caller may overwrite them before the backward pass.
    # A compiler, whose tensors are not plain, sees to that itself.
    if logits.requires_grad and torch.is_grad_enabled() and is_plain(logits):
        logits = _Copy.apply(logits)
    loss = cross_entropy(
        logits, target, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
    )
    return in_pytorchs_dtype(loss, logits, widens)


def translate(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Request:
    options = (False, (size_average, reduce), ignore_index, reduction, label_smoothing)
    return Request((input, target, weight), options)


def widened(request: Request) -> Request:
    """Mark a request for logits that PyTorch would be given only after a cast to float32."""
    return request._replace(options=(True, *request.options[1:]))


_ROW = (
    f"`cross_entropy` over {_FEWEST_CLASSES} or more classes, with no class weights",
    f"from {power(_LEAST)}",
    f"from {power(GPU_BOUND)}",
)
_CALLS = {F.cross_entropy: translate}
LOSS = Takeover("cross_entropy", _run, _why_not, _ROW, _CALLS, helps_inductor=True)
TAKEOVERS = [LOSS]
