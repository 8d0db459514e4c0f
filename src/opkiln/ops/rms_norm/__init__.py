"""rms_norm: each row over its root mean square, times a weight for each column.

With r = 1 / sqrt(mean(x^2) + eps) and u = x r, the result is u w. Its gradients are
dx = r (g w - u mean(g w u)), and dw = the sum of g u over all rows.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike, infer_norm
from opkiln.ops.common.double_backward import by_autograd


def rms_norm(
    x: Tensor,
    weight: Tensor,
    /,
    eps: float = 1e-6,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight` along the last dimension.

    A 16-bit x may have a float32 weight. The result has the dtype of x.
    """
    return call(RMS_NORM, (x, weight), (eps,), (), backend, variant, out)


def _infer(x: TensorInfo, weight: TensorInfo, eps: complex) -> TensorInfo:
    return infer_norm(x, weight, None, eps)


def _infer_grad(
    x: TensorInfo, weight: TensorInfo, grad: TensorInfo, eps: complex
) -> list[TensorInfo]:
    check_alike(x, grad)
    return [_infer(x, weight, eps), dense(weight.shape, weight.dtype)]


def _reference(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.dtype == torch.float64 or not x.numel():
        return (x * _inverse_root(x, eps) * weight).to(x.dtype)
    return F.rms_norm(x.to(weight.dtype), weight.shape, weight, eps).to(x.dtype)


def _inverse_root(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def grad_formula(
    x: Tensor, weight: Tensor | None, grad: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the gradients of x and the weight, in plain PyTorch."""
    r = _inverse_root(x, eps)
    u, gw = x * r, grad if weight is None else grad * weight
    return r * (gw - u * (gw * u).mean(-1, keepdim=True)), (grad * u).sum_to_size(x.shape[-1])


def _gradient_terms(g: Tensor, x: Tensor, weight: Tensor, eps: float) -> list[Terms]:
    r, n = _inverse_root(x, eps), len(weight)
    u, gw = (x * r).abs(), (g * weight).abs()
    of_x = 2 * r * (gw + u * (gw * u).mean(-1, keepdim=True))
    return [Terms(of_x, n), Terms((g.abs() * u).sum_to_size(n), n + math.prod(x.shape[:-1]))]


def _arguments(samples: Samples, shape: Shape) -> tuple[Tensor, Tensor, float]:
    return samples.random(*shape), samples.random(shape[-1]), 1e-6


def _cases(samples: Samples) -> Iterator[Case]:
    for shape in [(0, 5), (5, 0), (7,), (3, 1), (1100, 5), (9, 128), (5, 1031), (40, 2048)]:
        yield Case(f"shape {shape}", _arguments(samples, shape))
    yield Case("long rows", _arguments(samples, (2, 40001)))
    for label, x in samples.layouts(3, 4, 96):
        yield Case(label, (x, samples.random(96), 1e-6))
    yield Case("a strided weight", (samples.random(4, 96), samples.random(192)[::2], 0))
    if samples.dtype.itemsize == 2:
        for shape in [(9, 1024), (3, 1031)]:
            weight = samples.of(torch.float32).random(shape[-1])
            yield Case(f"shape {shape}, a float32 weight", (samples.random(*shape), weight, 1e-6))
    x = samples.random(6, 96)
    x[0] = 0
    x[1] *= 1e-2  # where eps is as large as the mean square
    x[2] *= 1e4  # whose squares do not fit in float16
    yield Case("quiet and loud rows", (x.clamp(-6e4, 6e4), samples.random(96), 1e-4))
    x = samples.random(4, 96)
    x[0, 3], x[2, -1] = math.nan, math.inf
    yield Case("NaN and infinity", (x, samples.random(96), 1e-6))


RMS_NORM = declare(
    Operator(
        "rms_norm",
        "(Tensor x, Tensor weight, Scalar eps) -> Tensor",
        _infer,
        reference=_reference,
        terms=lambda x, weight, eps: Terms(_reference(x, weight, eps).abs(), len(weight)),
        gradient=Gradient(
            lambda b: b.run(GRAD, *b.saved, *b.grads, *b.attributes),
            saves=("x", "weight"),
            terms=_gradient_terms,
        ),
        flops_per_element=4,
        cases=_cases,
        workloads=(
            Workload("cuda", (32768, 4096), torch.bfloat16, _arguments),
            Workload("cuda", (32768, 4096), torch.bfloat16, _arguments, backward=True),
            Workload("cpu", (4096, 4096), torch.float32, _arguments),
        ),
        peers={
            "flag_gems": lambda gems, x, w, eps: gems.rms_norm(x, w.shape, w, eps),
            "liger_kernel.ops.rms_norm": lambda liger, *arguments: liger.LigerRMSNormFunction.apply(
                *arguments, 0.0, "gemma", False
            ),
        },
        batching=Batching(shared=("weight",)),
        autocast="float32",
        autocast_as="rms_norm",
    ),
    __name__,
)
GRAD: Operator = declare(
    Operator(
        "rms_norm_grad",
        "(Tensor x, Tensor weight, Tensor grad, Scalar eps) -> (Tensor, Tensor)",
        _infer_grad,
        output_names=("dx", "dweight"),
        gradient=by_autograd(grad_formula),
    ),
    __name__,
)
