"""matmul and linear. Their gradients are products of transposed views, which are read in place."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import dtype_names
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.activation import GELU_GRAD, RELU_GRAD, SILU_GRAD
from opkiln.ops.common.arguments import broadcast_shape
from opkiln.ops.common.gradients import sum_to_shape
from opkiln.ops.copy import reshaped

_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "silu": F.silu,
    "gelu": F.gelu,
}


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


def _check_dtypes(*tensors: TensorInfo | None) -> None:
    dtypes = [info.dtype for info in tensors if info is not None]
    if len(set(dtypes)) > 1:
        raise OpkilnError(f"the dtypes must match outside autocast, got {dtype_names(dtypes)}")


def _infer_matmul(a: TensorInfo, b: TensorInfo) -> TensorInfo:
    _check_dtypes(a, b)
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
    _check_dtypes(x, weight, bias)
    if activation not in _ACTIVATIONS:
        raise unknown_name("activation", activation, filter(None, _ACTIVATIONS))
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


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return _ACTIVATIONS[activation](F.linear(x, weight, bias))


def _linear_terms(x: Tensor, weight: Tensor, bias: Tensor | None, _: object) -> Terms:
    return Terms(F.linear(x.abs(), weight.abs(), None if bias is None else bias.abs()), x.shape[-1])


def _sizes(function: Callable[..., Tensor], g: Tensor, *inputs: Tensor | None) -> list[Terms]:
    """Return the gradient's terms for a function that is linear in each input."""
    leaves = [None if x is None else x.abs().requires_grad_() for x in inputs]
    present = [x for x in leaves if x is not None]
    with torch.enable_grad():
        sizes = torch.autograd.grad(function(*leaves), present, g.abs())
    products = g.numel() * present[0].shape[-1]
    return [Terms(size, products // max(size.numel(), 1)) for size in sizes]


def _matmul_gradient_terms(g: Tensor, a: Tensor, b: Tensor) -> list[Terms]:
    # Where a batch was broadcast, its products are stored before they are summed.
    terms = zip(_sizes(torch.matmul, g, a, b), (a, b), strict=True)
    return [
        t._replace(stored=t.size / 4) if x.dim() > 2 and x.shape[:-2] != g.shape[:-2] else t
        for t, x in terms
    ]


def _linear_gradient_terms(g: Tensor, *arguments: Any) -> list[Terms]:
    terms = _sizes(F.linear, g, *arguments[:3])
    if arguments[3] is None:
        return terms
    # With an activation, the backward pass first recomputes x @ weight.T, a sum of k terms, and
    # rounds grad * activation'(...) to the tensor's dtype. The bound must allow for both errors.
    return [Terms(2 * t.size, t.number + arguments[0].shape[-1], t.size / 4) for t in terms]


def _cost(backward: bool, a: Tensor, b: Tensor) -> tuple[int, int]:
    result = _infer_matmul(TensorInfo.of(a), TensorInfo.of(b))
    nbytes = (a.nbytes + b.nbytes) * (1 + backward) + result.nbytes
    return nbytes, 2 * result.numel * a.shape[-1] * (1 + backward)


def _scratch_allowance(a: Tensor, b: Tensor, *_: Any) -> int:
    """Operands may be repacked, or split into three bfloat16 parts."""
    return 2 * (a.nbytes + b.nbytes)


def _matmul_cases(samples: Samples) -> Iterator[Case]:
    for shapes in [
        ((0, 4), (4, 3)),
        ((3, 0), (0, 5)),
        ((7,), (7,)),
        ((40,), (2, 40, 24)),
        ((2, 24, 40), (40,)),
        ((136, 72), (72, 264)),
        ((67, 35), (35, 131)),
        ((8, 1100), (1100, 16)),
        ((3, 1100), (1100, 37)),
        ((3, 16, 24), (24, 40)),
        ((2, 1, 16, 24), (3, 24, 8)),
    ]:
        yield Case(f"shapes {shapes}", tuple(samples.random(*shape) for shape in shapes))
    for label, a in samples.layouts(24, 32):
        yield Case(label, (a, samples.random(40, 32).mT))
    a, b = samples.random(24, 37), samples.random(37, 40)
    a[3, 36], a[5, 0], b[7, 9] = math.nan, math.inf, -math.inf
    yield Case("NaN and infinity", (a, b))
    a, b = (samples.of(torch.float32).random(*shape) for shape in ((4, 9000), (9000, 8)))
    sparse = (a > 2.5).to(samples.dtype).index_fill(1, torch.tensor([0, 8999], device=a.device), 8)
    yield Case("a long inner dimension", (sparse, b.sign().to(samples.dtype)), exact=True)


def _linear_cases(samples: Samples) -> Iterator[Case]:
    def case(label: str, x: Tensor, n: int, bias: Tensor | None, activation: str | None) -> Case:
        return Case(label, (x, samples.random(n, x.shape[-1], scale=0.2), bias, activation))

    yield case("no rows", samples.random(0, 8), 8, samples.random(8), None)
    yield case("only the bias", samples.random(3, 0), 5, samples.random(5), "relu")
    yield case("no bias", samples.random(3, 24, 40), 56, None, None)
    yield case("a vector", samples.random(1100), 24, samples.random(24), "silu")
    yield case("a misaligned bias", samples.gapped(16, 32), 24, samples.shifted(24), None)
    yield case("gelu", samples.random(70, 40), 33, samples.random(33), "gelu")
    x, weight = samples.random(40, 16).round(), samples.random(24, 16).round()
    yield Case("relu", (x, weight, samples.random(24).round() + 0.5, "relu"), exact=True)


def _mkn(shape: Shape) -> Shape:
    """A workload's shape is (m, k, n). If it is shorter, its last size repeats."""
    if len(shape) > 3:
        raise OpkilnError(f"a product's shape is M x K x N, got {len(shape)} sizes")
    return (*shape, shape[-1], shape[-1])[:3]


_workload = partial(Workload, elements=lambda shape: math.prod(sorted(_mkn(shape))[1:]))


def _operands(samples: Samples, shape: Shape) -> tuple[Tensor, Tensor]:
    m, k, n = _mkn(shape)
    return samples.random(m, k), samples.random(k, n)


def _layer(samples: Samples, shape: Shape) -> tuple[Any, ...]:
    x, transposed = _operands(samples, shape)
    k, n = transposed.shape
    return x, samples.random(n, k, scale=k**-0.5), samples.random(n), "gelu"


MATMUL: Operator = declare(
    Operator(
        "matmul",
        "(Tensor a, Tensor b) -> Tensor",
        _infer_matmul,
        reference=torch.matmul,
        terms=lambda a, b: Terms(a.abs() @ b.abs(), a.shape[-1]),
        gradient=Gradient(_matmul_gradient, saves=("a", "b"), terms=_matmul_gradient_terms),
        autocast="lower",
        uses_tensor_cores=True,
        scratch_allowance=_scratch_allowance,
        cost=_cost,
        cases=_matmul_cases,
        workloads=(
            _workload("cuda", (4096, 4096, 4096), torch.bfloat16, _operands),
            _workload("cuda", (8192, 8192, 8192), torch.bfloat16, _operands),
            _workload("cuda", (16, 8192, 8192), torch.bfloat16, _operands),
            _workload("cuda", (4097, 4093, 4099), torch.bfloat16, _operands),
            _workload("cuda", (8192, 6144, 4096), torch.float32, _operands),
            _workload("cpu", (1024, 1024, 1024), torch.float32, _operands),
            _workload("bang", (512, 512, 512), torch.float32, _operands),
        ),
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
        reference=_linear,
        terms=_linear_terms,
        gradient=Gradient(
            _linear_gradient,
            saves=("x", "weight", "bias"),
            spares=_spared_by_linear,
            terms=_linear_gradient_terms,
        ),
        autocast="lower",
        uses_tensor_cores=True,
        scratch_allowance=_scratch_allowance,
        cost=lambda backward, x, weight, *_: _cost(backward, x, weight.mT),
        cases=_linear_cases,
        workloads=(
            _workload("cuda", (8192, 768, 3072), torch.bfloat16, _layer, "bias and gelu"),
            _workload("cpu", (256, 768, 3072), torch.float32, _layer, "bias and gelu"),
        ),
        batching=Batching(shared=("weight", "bias")),
        autocast_as="linear",
    ),
    __name__,
)
