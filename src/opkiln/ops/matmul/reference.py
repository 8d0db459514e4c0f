"""What matmul and linear are checked and timed with: references, terms, cases and workloads."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Case, Terms, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "silu": F.silu,
    "gelu": F.gelu,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return ACTIVATIONS[activation](F.linear(x, weight, bias))


def matmul_terms(a: Tensor, b: Tensor) -> Terms:
    return Terms(a.abs() @ b.abs(), a.shape[-1])


def linear_terms(x: Tensor, weight: Tensor, bias: Tensor | None, _: object) -> Terms:
    return Terms(F.linear(x.abs(), weight.abs(), None if bias is None else bias.abs()), x.shape[-1])


def _sizes(function: Callable[..., Tensor], g: Tensor, *inputs: Tensor | None) -> list[Terms]:
    """Return the gradient's terms for a function that is linear in each input."""
    leaves = [None if x is None else x.abs().requires_grad_() for x in inputs]
    present = [x for x in leaves if x is not None]
    with torch.enable_grad():
        sizes = torch.autograd.grad(function(*leaves), present, g.abs())
    products = g.numel() * present[0].shape[-1]
    return [Terms(size, products // max(size.numel(), 1)) for size in sizes]


def matmul_gradient_terms(g: Tensor, a: Tensor, b: Tensor) -> list[Terms]:
    # Where a batch was broadcast, its products are stored before they are summed.
    terms = zip(_sizes(torch.matmul, g, a, b), (a, b), strict=True)
    return [
        t._replace(stored=t.size / 4) if x.dim() > 2 and x.shape[:-2] != g.shape[:-2] else t
        for t, x in terms
    ]


def linear_gradient_terms(g: Tensor, *arguments: Any) -> list[Terms]:
    terms = _sizes(F.linear, g, *arguments[:3])
    if arguments[3] is None:
        return terms
    # With an activation, the backward pass first recomputes x @ weight.T, a sum of k terms, and
    # rounds grad * activation'(...) to the tensor's dtype. The bound must allow for both errors.
    return [Terms(2 * t.size, t.number + arguments[0].shape[-1], t.size / 4) for t in terms]


def scratch_allowance(a: Tensor, b: Tensor, *_: Any) -> int:
    """Operands may be repacked, or split into three bfloat16 parts."""
    return 2 * (a.nbytes + b.nbytes)


def matmul_cases(samples: Samples) -> Iterator[Case]:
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


def linear_cases(samples: Samples) -> Iterator[Case]:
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


MATMUL_WORKLOADS = (
    _workload("cuda", (4096, 4096, 4096), torch.bfloat16, _operands),
    _workload("cuda", (8192, 8192, 8192), torch.bfloat16, _operands),
    _workload("cuda", (16, 8192, 8192), torch.bfloat16, _operands),
    _workload("cuda", (4097, 4093, 4099), torch.bfloat16, _operands),
    _workload("cuda", (8192, 6144, 4096), torch.float32, _operands),
    _workload("cpu", (1024, 1024, 1024), torch.float32, _operands),
    _workload("bang", (512, 512, 512), torch.float32, _operands),
)
LINEAR_WORKLOADS = (
    _workload("cuda", (8192, 768, 3072), torch.bfloat16, _layer, "bias and gelu"),
    _workload("cpu", (256, 768, 3072), torch.float32, _layer, "bias and gelu"),
)
