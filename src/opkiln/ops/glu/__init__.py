"""swiglu and geglu, over the two halves of one tensor or over a pair of tensors."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense_like
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import broadcast_shape, check_alike, promoted_dtype
from opkiln.ops.common.double_backward import by_autograd, vjp
from opkiln.ops.common.gradients import broadcast_terms, sum_to_shape
from opkiln.ops.common.pointwise import SHAPES, on_both, one_tensor, two_tensors

# The operators of each form, with their gradients, for variants.py.
OVER_HALVES: list[Operator] = []
OVER_PAIRS: list[Operator] = []
Formula = Callable[[Tensor, Tensor], Tensor]


def swiglu(
    x: Tensor,
    /,
    up: Tensor | None = None,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`silu(first half) * second half` of the last dimension; with `up`, `silu(x) * up`."""
    if up is None:
        return call(SWIGLU, (x,), (), (), backend, variant, out)
    return call(SWIGLU_PAIR, (x, up), (), (), backend, variant, out)


def geglu(
    x: Tensor,
    /,
    gate: Tensor | None = None,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`first half * gelu(second half)` of the last dimension; with `gate`, `x * gelu(gate)`.

    GELU is the erf form. Mind that `swiglu` gates the other half.
    """
    if gate is None:
        return call(GEGLU, (x,), (), (), backend, variant, out)
    return call(GEGLU_PAIR, (x, gate), (), (), backend, variant, out)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    first, second = x.split([x.shape[-1] // 2] * 2, -1)
    return first, second


def _gradient_terms(g: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Bound both halves' gradients. A NaN need not reach its own gradient, so it counts as 0."""
    return g.abs() * (1 + a.abs().nan_to_num(0, 0)) * (1 + b.abs().nan_to_num(0, 0))


def _halves_cases(samples: Samples) -> Iterator[Case]:
    for shape in [(0,), (0, 6), (2,), (14,), (4096,), (9, 2 * 515), (3, 2, 2)]:
        yield Case(f"shape {shape}", (samples.random(*shape, scale=3.0),))
    for label, x in samples.layouts(5, 6, 48):
        yield Case(label, (x,))
    for label, values in [("extremes", samples.extremes() / 16), ("NaN", samples.non_finite())]:
        moderate = torch.full_like(values, 0.25)
        yield Case(f"{label} first", (torch.cat([values, moderate]),))
        yield Case(f"{label} second", (torch.cat([moderate, values]),))


def _pair_cases(samples: Samples) -> Iterator[Case]:
    for shape in SHAPES:
        yield Case(f"shape {shape}", two_tensors(samples, shape))
    yield Case("gapped rows", (samples.gapped(6, 40), samples.random(6, 40)))
    yield Case("broadcast", (samples.random(6, 40), samples.random(40)))


def _over_halves(name: str, second: str, formula: Formula, **contract: Any) -> Operator:
    def infer(x: TensorInfo) -> TensorInfo:
        if x.rank == 0 or x.shape[-1] % 2:
            raise OpkilnError(
                f"the last dimension must be even, got shape {x.shape}; "
                f"pass the two halves as {name}(x, {second})"
            )
        half = TensorInfo((*x.shape[:-1], x.shape[-1] // 2), x.strides, x.dtype)
        return dense_like(half.shape, x.dtype, half)

    def infer_grad(grad: TensorInfo, x: TensorInfo) -> TensorInfo:
        check_alike(grad, infer(x))
        return dense_like(x.shape, x.dtype, x)

    def reference(x: Tensor) -> Tensor:
        return formula(*_halves(x))

    grad = Operator(
        f"{name}_grad",
        "(Tensor grad, Tensor x) -> Tensor",
        infer_grad,
        gradient=by_autograd(lambda grad, x: vjp(reference, [x], [grad])),
        batching=Batching(),
    )
    op = Operator(
        name,
        "(Tensor x) -> Tensor",
        infer,
        reference=reference,
        terms=lambda x: Terms(torch.mul(*_halves(x)).abs()),
        gradient=Gradient(
            lambda b: [b.run(grad, *b.grads, *b.saved)],
            saves=("x",),
            terms=lambda g, x: [Terms(torch.cat([_gradient_terms(g, *_halves(x))] * 2, -1))],
        ),
        flops_per_element=6,
        cases=_halves_cases,
        **contract,
        batching=Batching(),
    )
    OVER_HALVES.extend(declare(each, __name__) for each in (op, grad))
    return op


def _over_pair(name: str, second: str, formula: Formula) -> Operator:
    def infer(x: TensorInfo, other: TensorInfo) -> TensorInfo:
        return dense_like(broadcast_shape(x, other), promoted_dtype(x, other), x, other)

    def infer_grad(grad: TensorInfo, x: TensorInfo, other: TensorInfo) -> list[TensorInfo]:
        check_alike(grad, result := infer(x, other))
        return [result, result]

    def gradient(b: Backward) -> list[Tensor | None]:
        both = zip(b.run(grad, *b.grads, *b.saved), b.shapes, b.needed, strict=True)
        return [sum_to_shape(b, each, shape) if needed else None for each, shape, needed in both]

    def grad_formula(grad: Tensor, *inputs: Tensor) -> Any:
        return vjp(formula, [x.to(grad.dtype).expand_as(grad) for x in inputs], [grad])

    def gradient_terms(g: Tensor, *inputs: Tensor) -> list[Terms]:
        size = _gradient_terms(g, *inputs)
        # The terms of a broadcast input's gradient are stored before they are summed.
        terms = [broadcast_terms(size, x) for x in inputs]
        return [t._replace(stored=t.size / 4) if t.number > 1 else t for t in terms]

    tensors = f"Tensor x, Tensor {second}"
    grad = Operator(
        f"{name}_grad.pair",
        f"(Tensor grad, {tensors}) -> (Tensor, Tensor)",
        infer_grad,
        gradient=by_autograd(grad_formula),
        batching=Batching(broadcasts=True),
    )
    op = Operator(
        f"{name}.pair",
        f"({tensors}) -> Tensor",
        infer,
        reference=formula,
        terms=lambda a, b: Terms((a * b).abs()),
        gradient=Gradient(gradient, saves=("x", second), terms=gradient_terms),
        in_place=True,
        flops_per_element=12,
        cases=_pair_cases,
        batching=Batching(broadcasts=True),
    )
    OVER_PAIRS.extend(declare(each, __name__) for each in (op, grad))
    return op


def _swiglu(first: Tensor, second: Tensor) -> Tensor:
    return F.silu(first) * second


def _geglu(first: Tensor, second: Tensor) -> Tensor:
    return first * F.gelu(second)


_WORKLOADS = on_both(one_tensor(), (8192, 28672), torch.bfloat16)
SWIGLU = _over_halves(
    "swiglu",
    "up",
    _swiglu,
    workloads=(
        *_WORKLOADS,
        Workload("cuda", (8192, 28672), torch.bfloat16, one_tensor(), backward=True),
    ),
    peers={
        "flag_gems": lambda gems, x: gems.silu_and_mul(*_halves(x)),
        "liger_kernel.ops.swiglu": lambda liger, x: liger.LigerFusedGateUpSiLUMulFunction.apply(x),
    },
)
SWIGLU_PAIR = _over_pair("swiglu", "up", _swiglu)
GEGLU = _over_halves(
    "geglu",
    "gate",
    _geglu,
    workloads=_WORKLOADS,
    peers={"flag_gems": lambda gems, x: gems.gelu_and_mul(*reversed(_halves(x)))},
)
GEGLU_PAIR = _over_pair("geglu", "gate", _geglu)
