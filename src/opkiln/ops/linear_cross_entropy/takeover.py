"""When `linear_cross_entropy` replaces a model's head and its loss. Only `fused_loss` asks."""

from typing import Any

import torch
from torch import Tensor

from opkiln.core.tensors import TensorInfo
from opkiln.ops.common.takeover import Situation, Takeover
from opkiln.ops.cross_entropy.takeover import in_pytorchs_dtype, why_not_options
from opkiln.ops.linear_cross_entropy import LINEAR_CROSS_ENTROPY, linear_cross_entropy


def _why_not(at: Situation, *given: Any) -> str | None:
    x, weight, bias = map(at.lowered, given[:3])
    target: TensorInfo = given[3]
    if target.dtype != torch.int64:
        return "it needs class indices"
    LINEAR_CROSS_ENTROPY.infer(x, weight, target, bias, *given[7:])
    return why_not_options(given[4], given[6])


def _run(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Tensor:
    _, widens, _, ignored, reduction, smoothing = rest
    loss = linear_cross_entropy(
        x,
        weight,
        target,
        bias,
        ignore_index=ignored,
        reduction=reduction,
        label_smoothing=smoothing,
    )
    return in_pytorchs_dtype(loss, x, widens)


_ROW = ("the head and the loss together", "with `fused_loss`", "with `fused_loss`")
HEAD_AND_LOSS = Takeover("linear_cross_entropy", _run, _why_not, _ROW)
TAKEOVERS = [HEAD_AND_LOSS]
