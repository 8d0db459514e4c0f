"""matmul and linear. Their gradients are products of transposed views, which are read in place."""

import math

import torch
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Gradient, Operator
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.core.tensors import TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.activation import GELU_GRAD, RELU_GRAD, SILU_GRAD
from opkiln.ops.common.arguments import broadcast_shape, check_same_dtype
from opkiln.ops.common.gradients import sum_to_shape
from opkiln.ops.copy import reshaped
from opkiln.ops.matmul import reference


def matmul(
    a: Tensor,
    b: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """As `torch.matmul`, with its rules for vectors, batches and broadcasting."""
    return call(MATMUL, (a, b), (), (), backend, variant, out)


def linear(
    x: Tensor,
    weight: Tensor,
    /,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias)` in one kernel. It is "relu", "silu" or "gelu" (erf)."""
    return call(LINEAR, (x, weight, bias), (), (activation,), backend, variant, out)


def _infer_matmul(a: TensorInfo, b: TensorInfo) -> TensorInfo:
    check_same_dtype(a, b)
    if a.rank == 0 or b.rank == 0:
        raise OpkilnError(f"both need at least one dimension, got shapes {a.shape} and {b.shape}")
    inner = b.shape[-min(b.rank, 2)]
    if a.shape[-1] != inner:
        raise OpkilnError(
            f"the inner sizes {a.shape[-1]} and {inner} of shapes {a.shape} and {b.shape} differ"
        )
    batch = broadcast_shape(dense(a.shape[:-2], a.dtype), dense(b.shape[:-2], b.dtype))
    return dense((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ())), a.dtype)


def _infer_linear(
    x: TensorInfo, weight: TensorInfo, bias: TensorInfo | None, activation: str | None
) -> TensorInfo:
    check_same_dtype(x, weight, bias)
    if activation not in reference.ACTIVATIONS:
        raise unknown_name("activation", activation, filter(None, reference.ACTIVATIONS))
    if x.rank == 0 or weight.rank != 2 or x.shape[-1] != weight.shape[1]:
        raise OpkilnError(
            f"x must be (..., k) and weight (n, k), got shapes {x.shape} and {weight.shape}"
        )
    if bias is not None and bias.shape not in ((), (1,), weight.shape[:1]):
        raise OpkilnError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")
    return dense((*x.shape[:-1], weight.shape[0]), x.dtype)


def _as_rows(b: Backward, x: Tensor) -> Tensor:
    return x if x.dim() == 2 else reshaped(b, x, (math.prod(x.shape[:-1]), x.shape[-1]))


def _matmul_gradient(b: Backward) -> list[Tensor | None]:
    (grad,), (left, right) = b.grads, b.saved
    if right.dim() == 1:
        grad, right = grad.unsqueeze(-1), right.unsqueeze(-1)
    if left.dim() == 1:
        grad, left = grad.unsqueeze(-2), left.unsqueeze(0)

    def summed(first: Tensor, second: Tensor, like: Tensor) -> Tensor:
        """Compute `first.mT @ second`, summed down to the shape of `like`."""
        if like.dim() == 2 and first.dim() > 2:  # The batch joins the inner dimension.
            first, second = _as_rows(b, first), _as_rows(b, second)
        return sum_to_shape(b, b.run(MATMUL, first.mT, second), tuple(like.shape))

    return [
        summed(grad.mT, right.mT, left).view(b.shapes[0]) if b.needed[0] else None,
        summed(left, grad, right).view(b.shapes[1]) if b.needed[1] else None,
    ]


def _linear_gradient(b: Backward) -> list[Tensor | None]:
    (grad,), (x, weight, bias), (activation,) = b.grads, b.saved, b.attributes
    if activation is not None:  # Its input was never stored, so it is computed again.
        before = b.run(LINEAR, x, weight, bias, None)
        grad = b.run(
            {"relu": RELU_GRAD, "silu": SILU_GRAD, "gelu": GELU_GRAD}[activation], grad, before
        )
    dweight = None
    if b.needed[1]:
        rows, x = _as_rows(b, grad), _as_rows(b, x)
        # A transposed weight gets a transposed gradient, which autograd would otherwise copy.
        is_transposed = weight is not None and weight.stride(1) > weight.stride(0)
        dweight = b.run(MATMUL, x.mT, rows).mT if is_transposed else b.run(MATMUL, rows.mT, x)
    return [
        b.run(MATMUL, grad, weight) if b.needed[0] else None,
        dweight,
        sum_to_shape(b, grad, b.shapes[2]) if b.needed[2] else None,
    ]


def _spared_by_linear(needed: tuple[bool, ...], activation: str | None) -> tuple[str, ...]:
    """Each factor serves only the other's gradient. So a frozen layer does not keep its input."""
    wanted = {"x": needed[1], "weight": needed[0], "bias": False}
    return () if activation else tuple(name for name in wanted if not wanted[name])


def _cost(backward: bool, a: Tensor, b: Tensor) -> tuple[int, int]:
    result = _infer_matmul(TensorInfo.of(a), TensorInfo.of(b))
    nbytes = (a.nbytes + b.nbytes) * (1 + backward) + result.nbytes
    return nbytes, 2 * result.numel * a.shape[-1] * (1 + backward)


MATMUL: Operator = declare(
    Operator(
        "matmul",
        "(Tensor a, Tensor b) -> Tensor",
        _infer_matmul,
        reference=torch.matmul,
        terms=reference.matmul_terms,
        gradient=Gradient(
            _matmul_gradient, saves=("a", "b"), terms=reference.matmul_gradient_terms
        ),
        autocast="lower",
        uses_tensor_cores=True,
        scratch_allowance=reference.scratch_allowance,
        cost=_cost,
        cases=reference.matmul_cases,
        workloads=reference.MATMUL_WORKLOADS,
        batching=Batching(broadcasts=True, least_rank=2),
        autocast_as="matmul",
    ),
    __name__,
)
LINEAR: Operator = declare(
    Operator(
        "linear",
        "(Tensor x, Tensor weight, Tensor? bias, str? activation) -> Tensor",
        _infer_linear,
        reference=reference.linear,
        terms=reference.linear_terms,
        gradient=Gradient(
            _linear_gradient,
            saves=("x", "weight", "bias"),
            spares=_spared_by_linear,
            terms=reference.linear_gradient_terms,
        ),
        autocast="lower",
        uses_tensor_cores=True,
        scratch_allowance=reference.scratch_allowance,
        cost=lambda backward, x, weight, *_: _cost(backward, x, weight.mT),
        cases=reference.linear_cases,
        workloads=reference.LINEAR_WORKLOADS,
        batching=Batching(shared=("weight", "bias")),
        autocast_as="linear",
    ),
    __name__,
)
