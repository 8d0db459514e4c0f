"""linear_cross_entropy: a linear layer and its loss, with the logits of only some rows at a time.

The logits are gone by the backward pass, and to compute them again costs a fourth product. But the
gradients of a mean or a sum are known up to one factor, which is the incoming gradient. So the
overload `gradients` computes them in the forward pass, and the backward pass only scales them.
"""

from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Gradient, Operator
from opkiln.core.dtypes import widened
from opkiln.core.errors import OpkilnError
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_given, check_same_dtype
from opkiln.ops.common.gradients import is_for_training, only_first_gradient
from opkiln.ops.cross_entropy import check_options, checked_options
from opkiln.ops.linear_cross_entropy import reference


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    /,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), target, ...)`, a chunk of rows at a time.

    x is `(..., k)`, weight `(classes, k)`, and target holds int64 class indices `(...)`.
    """
    tensors = (x, weight, target, bias)
    options = checked_options("linear_cross_entropy", ignore_index, reduction, label_smoothing)
    if is_for_training(tensors, out):
        wanted = tuple(isinstance(t, Tensor) and t.requires_grad for t in (x, weight, bias))
        return call(WITH_GRADIENTS, tensors, (), options + wanted, backend, variant)[0]
    return call(LINEAR_CROSS_ENTROPY, tensors, (), options, backend, variant, out)


def _infer(
    x: TensorInfo, weight: TensorInfo, target: TensorInfo, bias: TensorInfo | None, *options: Any
) -> TensorInfo:
    check_options(*options)
    check_same_dtype(x, weight, bias)
    if weight.rank != 2 or x.shape != (*target.shape, weight.shape[1]):
        raise OpkilnError(
            "x must be (..., k), weight (classes, k) and target (...), "
            f"got {x.shape}, {weight.shape} and {target.shape}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise OpkilnError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")
    return dense(target.shape if options[1] == "none" else (), widened(x.dtype))


def _gradients(x: TensorInfo, weight: TensorInfo, wanted: list[bool]) -> list[TensorInfo]:
    """Describe the gradients of x, the weight and the bias. One that is not wanted is empty."""
    shapes = zip((x.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    return [dense(shape if is_wanted else (0,), x.dtype) for shape, is_wanted in shapes]


def _can_be_early(dtype: torch.dtype, reduction: str) -> bool:
    """Tell whether the gradients can be computed before the incoming one is known.

    With no reduction, each row has a factor of its own, which cannot be applied after the rows are
    summed. In float16, the factor is the loss scale that keeps the gradients from underflowing.
    """
    return reduction != "none" and dtype != torch.float16


def _infer_with_gradients(x: TensorInfo, weight: TensorInfo, *others: Any) -> list[TensorInfo]:
    loss, is_early = _infer(x, weight, *others[:-3]), _can_be_early(x.dtype, others[3])
    return [loss, *_gradients(x, weight, [is_early and each for each in others[-3:]])]


def _infer_grad(x: TensorInfo, weight: TensorInfo, *others: Any) -> list[TensorInfo]:
    target, bias, grad, *options = others
    check_given("grad", grad, _infer(x, weight, target, bias, *options[:-3]))
    return _gradients(x, weight, options[-3:])


def _infer_scaled(gradient: TensorInfo, grad: TensorInfo) -> TensorInfo:
    check_given("grad", grad, dense((), widened(gradient.dtype)))
    return dense(gradient.shape, gradient.dtype)


def _gradient(b: Backward) -> list[Tensor | None]:
    inputs, early, options, wanted = b.saved[:4], b.saved[4:], b.attributes[:3], b.attributes[3:]
    grad, needed = only_first_gradient(b, "linear_cross_entropy"), (*b.needed[:2], b.needed[3])
    if needed == wanted and _can_be_early(b.dtypes[0], options[1]):
        pairs = zip(early, needed, strict=True)
        found = [b.run(SCALED, g, grad, spare=g) if n else None for g, n in pairs]
    else:
        found = b.run(GRAD, *inputs, grad, *options, *needed)
    dx, dweight, dbias = (g if n else None for g, n in zip(found, needed, strict=True))
    return [dx, dweight, None, dbias]


def _public(*arguments: Any, **choice: Any) -> Tensor:
    named = dict(zip(LINEAR_CROSS_ENTROPY.signature.option_names, arguments[4:], strict=True))
    x, weight, target, bias = arguments[:4]
    return linear_cross_entropy(x, weight, target, bias, **named, **choice)


_TENSORS = "Tensor x, Tensor weight, Tensor target, Tensor? bias"
_OPTIONS = "int ignore_index, str reduction, float label_smoothing"
_WANTED = "bool for_x, bool for_weight, bool for_bias"
_INPUTS, _GRADIENTS = ("x", "weight", "target", "bias"), ("dx", "dweight", "dbias")
_TARGETS = {"target": (torch.int64,)}
_FORWARD: dict[str, Any] = {"own_dtypes": _TARGETS, "autocast": "lower", "autocast_as": "linear"}
LINEAR_CROSS_ENTROPY: Operator = declare(
    Operator(
        "linear_cross_entropy",
        f"({_TENSORS}, {_OPTIONS}) -> Tensor",
        _infer,
        reference=reference.linear_cross_entropy,
        terms=reference.terms,
        gradient=Gradient(
            _gradient, saves=_INPUTS, terms=reference.gradient_terms, is_timed_with_forward=True
        ),
        public=_public,
        uses_tensor_cores=True,
        scratch_allowance=reference.scratch_allowance,
        cost=reference.cost,
        cases=reference.cases,
        workloads=reference.WORKLOADS,
        peers={"liger_kernel.transformers.functional": reference.through_liger},
        batching=Batching(shared=("weight", "bias")),
        **_FORWARD,
    ),
    __name__,
)
WITH_GRADIENTS: Operator = declare(
    Operator(
        "linear_cross_entropy.gradients",
        f"({_TENSORS}, {_OPTIONS}, {_WANTED}) -> (Tensor, Tensor, Tensor, Tensor)",
        _infer_with_gradients,
        output_names=("out", *_GRADIENTS),
        gradient=Gradient(_gradient, saves=_INPUTS + _GRADIENTS),
        **_FORWARD,
    ),
    __name__,
)
GRAD: Operator = declare(
    Operator(
        "linear_cross_entropy_grad",
        f"({_TENSORS}, Tensor grad, {_OPTIONS}, {_WANTED}) -> (Tensor, Tensor, Tensor)",
        _infer_grad,
        own_dtypes=_TARGETS,
        output_names=_GRADIENTS,
    ),
    __name__,
)
SCALED: Operator = declare(
    Operator(
        "linear_cross_entropy_grad.scaled",
        "(Tensor gradient, Tensor grad) -> Tensor",
        _infer_scaled,
        in_place=True,
    ),
    __name__,
)
