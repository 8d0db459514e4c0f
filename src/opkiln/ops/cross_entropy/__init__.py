"""cross_entropy: the loss of each row of logits against its target class, and their mean or sum.

With p = softmax(x) and q the smoothed one-hot target, a row's loss is -sum(q log p), and its
gradient is p - q.

The overload `stats` also gives what the gradient needs: each row's largest logit and 1 / (its sum
of e^(x - largest)), and the count of targets that are not ignored.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Gradient, Operator
from opkiln.core.dtypes import widened
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.core.tensors import ALIGNMENT, CACHE_LINE, Shape, TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_given, real_number
from opkiln.ops.common.double_backward import by_autograd
from opkiln.ops.common.gradients import is_for_training, only_first_gradient
from opkiln.ops.cross_entropy import reference

_REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    /,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As PyTorch's, for logits `(..., classes)` and int64 class indices `(...)`.

    16-bit logits give a float32 loss. A target that is out of range is an error on the CPU, and
    gives a NaN loss elsewhere.
    """
    tensors = (logits, target)
    options = checked_options("cross_entropy", ignore_index, reduction, label_smoothing)
    if is_for_training(tensors, out):
        return call(WITH_STATS, tensors, (), options, backend, variant)[0]
    return call(CROSS_ENTROPY, tensors, (), options, backend, variant, out)


def checked_options(op: str, ignore_index: int, reduction: str, smoothing: Any) -> tuple[Any, ...]:
    """Return the options with the schema's types. `check_options` checks their values."""
    if type(reduction) is not str:
        raise unknown_name("reduction", reduction, _REDUCTIONS, op)
    return ignore_index, reduction, real_number(op, "label_smoothing", smoothing)


def check_options(ignore_index: int, reduction: str, label_smoothing: float) -> None:
    if reduction not in _REDUCTIONS:
        raise unknown_name("reduction", reduction, _REDUCTIONS)
    if not 0 <= label_smoothing <= 1:
        raise OpkilnError(f"label_smoothing must be from 0 to 1, got {label_smoothing}")
    if not -(2**63) <= ignore_index < 2**63:
        raise OpkilnError(f"ignore_index must fit in int64, got {ignore_index}")


def _infer_with_stats(logits: TensorInfo, target: TensorInfo, *options: Any) -> list[TensorInfo]:
    check_options(*options)
    if logits.rank == 0 or target.shape != logits.shape[:-1]:
        raise OpkilnError(
            f"logits must be (..., classes) and target (...), got {logits.shape} and "
            f"{target.shape}; for classes in dimension 1, pass logits.movedim(1, -1)"
        )
    dtype, is_reduced = widened(logits.dtype), options[1] != "none"
    loss, count = ((), ()) if is_reduced else (target.shape, (0,))
    return [dense(shape, dtype) for shape in (loss, (*target.shape, 2), count)]


def _infer_grad(
    logits: TensorInfo,
    target: TensorInfo,
    stats: TensorInfo,
    count: TensorInfo | None,
    grad: TensorInfo,
    *options: Any,
) -> TensorInfo:
    loss, wanted_stats, _ = _infer_with_stats(logits, target, *options)
    check_given("stats", stats, wanted_stats)
    check_given("grad", grad, loss)
    if count is not None:
        check_given("count", count, dense((), loss.dtype))
    padded = with_padded_rows(logits)
    return padded if logits.strides == padded.strides else dense(logits.shape, logits.dtype)


def with_padded_rows(logits: TensorInfo) -> TensorInfo:
    """Start each row of a ragged matrix on a cache line, where a product can read it in place."""
    if logits.rank != 2 or logits.shape[1] * logits.dtype.itemsize % ALIGNMENT == 0:
        return dense(logits.shape, logits.dtype)
    return on_cache_lines(logits.shape, logits.dtype)


def on_cache_lines(shape: Shape, dtype: torch.dtype) -> TensorInfo:
    """Describe a new matrix whose rows are padded to whole cache lines."""
    line = CACHE_LINE // dtype.itemsize
    return TensorInfo(shape, ((shape[1] + line - 1) // line * line, 1), dtype)


def _from_stats(b: Backward, *saved: Tensor) -> list[Tensor | None]:
    *tensors, count = saved or b.saved
    divisor = count if b.attributes[1] == "mean" else None
    grad = only_first_gradient(b, "cross_entropy")
    return [b.run(GRAD, *tensors, divisor, grad, *b.attributes), None]


def _from_inputs(b: Backward) -> list[Tensor | None]:
    """Only `torch.ops` callers come here; `cross_entropy` itself saves the statistics."""
    return _from_stats(b, *b.saved, *b.run(WITH_STATS, *b.saved, *b.attributes)[1:])


def _grad_formula(
    logits: Tensor, target: Tensor, stats: Tensor, count: Tensor | None, grad: Tensor, *options: Any
) -> Tensor:
    (ignore_index, _, smoothing), classes = options, logits.shape[-1]
    is_ignored = (target == ignore_index)[..., None]
    is_target = torch.arange(classes, device=target.device) == target[..., None]
    p = logits.masked_fill(is_ignored, 0).softmax(-1)
    q = is_target.to(p.dtype) * (1 - smoothing) + smoothing / max(classes, 1)
    factor = grad if count is None else grad / count.detach().clamp(min=1)
    return ((p - q) * factor[..., None]).masked_fill(is_ignored, 0)


def _public(logits: Tensor, target: Tensor, *options: Any, **choice: Any) -> Tensor:
    named = dict(zip(CROSS_ENTROPY.signature.option_names, options, strict=True))
    return cross_entropy(logits, target, **named, **choice)


def _declare(name: str, schema: str, infer: Any, **contract: Any) -> Operator:
    """Autocast casts nothing here: the loss is float32 already, and a cast would add two passes."""
    targets = {"target": (torch.int64,)}
    op = Operator(name, schema, infer, own_dtypes=targets, batching=Batching(), **contract)
    return declare(op, __name__)


_TENSORS = "Tensor logits, Tensor target"
_OPTIONS = "int ignore_index, str reduction, float label_smoothing"
CROSS_ENTROPY: Operator = _declare(
    "cross_entropy",
    f"({_TENSORS}, {_OPTIONS}) -> Tensor",
    lambda *arguments: _infer_with_stats(*arguments)[0],
    reference=reference.cross_entropy,
    terms=reference.terms,
    gradient=Gradient(
        _from_inputs,
        saves=("logits", "target"),
        terms=reference.gradient_terms,
        is_timed_with_forward=True,
    ),
    public=_public,
    cost=reference.cost,
    cases=reference.cases,
    workloads=reference.WORKLOADS,
    peers={"liger_kernel.transformers.functional": reference.through_liger},
)
WITH_STATS: Operator = _declare(
    "cross_entropy.stats",
    f"({_TENSORS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    _infer_with_stats,
    output_names=("out", "stats", "count"),
    gradient=Gradient(_from_stats, saves=("logits", "target", "stats", "count")),
)
GRAD: Operator = _declare(
    "cross_entropy_grad",
    f"({_TENSORS}, Tensor stats, Tensor? count, Tensor grad, {_OPTIONS}) -> Tensor",
    _infer_grad,
    gradient=by_autograd(_grad_formula, constants=("stats", "count")),
)
