"""layer_norm: each row less its mean, over its standard deviation, times a weight, plus a bias.

With r = 1 / sqrt(variance + eps) and u = (x - mean) r, the result is u w + b. Its gradients are
dx = r (g w - mean(g w) - u mean(g w u)), and the sums of g u and of g over all rows.

The overload `stats` also gives three numbers for each row, from which the gradient computes u again
as (x - center) r - shift. The center is nearly the mean, and the shift makes up the difference.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.dtypes import widened
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike, check_given, check_parameter, infer_norm
from opkiln.ops.common.double_backward import by_autograd
from opkiln.ops.common.gradients import is_for_training, only_first_gradient


def layer_norm(
    x: Tensor,
    /,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last dimension.

    A 16-bit x may have float32 parameters. The result has the dtype of x.
    """
    tensors = (x, weight, bias)
    if is_for_training(tensors, out):
        return call(WITH_STATS, tensors, (eps,), (), backend, variant)[0]
    return call(LAYER_NORM, tensors, (eps,), (), backend, variant, out)


def infer_stats(x: TensorInfo) -> TensorInfo:
    return dense((*x.shape[:-1], 3), widened(x.dtype))


def _infer_grad(
    x: TensorInfo, weight: TensorInfo | None, stats: TensorInfo, grad: TensorInfo
) -> TensorInfo:
    check_alike(x, grad)
    check_given("stats", stats, infer_stats(x))
    return infer_norm(x, weight, None)


def _infer_affine_grad(x: TensorInfo, *arguments: Any) -> list[TensorInfo]:
    *tensors, dtype = arguments
    dx, of_parameter = _infer_grad(x, *tensors), dense(x.shape[-1:], dtype)
    check_parameter("weight", of_parameter, x)
    return [dx, of_parameter, of_parameter]


def _from_stats(b: Backward, *saved: Tensor) -> list[Tensor | None]:
    arguments = (*(saved or b.saved), only_first_gradient(b, "layer_norm"))
    if not any(b.needed[1:]):
        return [b.run(GRAD, *arguments), None, None]
    # If only one of the parameters is float32, autograd narrows the other's gradient.
    dtype = torch.float32 if torch.float32 in b.dtypes else b.dtypes[0]
    pairs = zip(b.run(AFFINE_GRAD, *arguments, dtype), b.needed, strict=True)
    return [each if needed else None for each, needed in pairs]


def _from_inputs(b: Backward) -> list[Tensor | None]:
    """Only `torch.ops` callers come here; `layer_norm` itself saves the statistics."""
    return _from_stats(b, *b.saved[:2], b.run(WITH_STATS, *b.saved, *b.attributes)[1])


def _reference(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    if x.dtype == torch.float64 or not x.numel():
        u = _normalized(x, eps)[0]
        u = u if weight is None else u * weight
        return (u if bias is None else u + bias).to(x.dtype)
    tensors = (x, weight, bias)
    dtype = x.dtype if all(t is None or t.dtype == x.dtype for t in tensors) else torch.float32
    weight, bias = (t if t is None else t.to(dtype) for t in (weight, bias))
    return F.layer_norm(x.to(dtype), x.shape[-1:], weight, bias, eps).to(x.dtype)


def _normalized(x: Tensor, eps: float | Tensor) -> tuple[Tensor, Tensor]:
    """Return u and r."""
    deviation = x - x.mean(-1, keepdim=True)
    r = (deviation.square().mean(-1, keepdim=True) + eps).rsqrt()
    return deviation * r, r


def grad_formula(
    x: Tensor, weight: Tensor | None, grad: Tensor, eps: float | Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of x, the weight and the bias, in plain PyTorch."""
    (u, r), n = _normalized(x, eps), x.shape[-1]
    gw = grad if weight is None else grad * weight
    dx = r * (gw - gw.mean(-1, keepdim=True) - u * (gw * u).mean(-1, keepdim=True))
    return dx, (grad * u).sum_to_size(n), grad.sum_to_size(n)


def _grad_formula_from_stats(
    x: Tensor, weight: Tensor | None, stats: Tensor, grad: Tensor, *_: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient's operators are not given eps, but it is 1 / r^2 less the variance."""
    variance = (x - x.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)
    return grad_formula(x, weight, grad, (stats[..., 1:2] ** -2 - variance).detach())


def _size_of_u(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the terms of u, and r. The mean may be rounded, but it must not spoil the variance."""
    u, r = _normalized(x, eps)
    return u.abs() + x.abs().mean(-1, keepdim=True) * r, r


def _terms(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Terms:
    size = _size_of_u(x, eps)[0] * (1 if weight is None else weight.abs())
    return Terms(size + (0 if bias is None else bias.abs()), x.shape[-1])


def _gradient_terms(
    g: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Terms]:
    (size, r), u = _size_of_u(x, eps), _normalized(x, eps)[0].abs()
    n, rows = x.shape[-1], math.prod(x.shape[:-1])
    gw = g.abs() if weight is None else (g * weight).abs()
    means = [(gw * each).mean(-1, keepdim=True) for each in (1, u, size)]
    terms = [Terms(r * (gw + means[0] + size * means[1] + u * means[2]), n)]
    terms += [] if weight is None else [Terms((g.abs() * size).sum_to_size(n), n + rows)]
    return terms + ([] if bias is None else [Terms(g.abs().sum_to_size(n), rows)])


def _arguments(samples: Samples, shape: Shape) -> tuple[Tensor, Tensor, Tensor, float]:
    return samples.random(*shape), samples.random(shape[-1]), samples.random(shape[-1]), 1e-5


def _cases(samples: Samples) -> Iterator[Case]:
    for shape in [(0, 5), (5, 0), (7,), (3, 1), (9, 768), (1100, 5), (5, 1031), (20, 4096)]:
        yield Case(f"shape {shape}", _arguments(samples, shape))
    yield Case("long rows", _arguments(samples, (2, 40001)))
    x, weight, bias, eps = _arguments(samples, (12, 96))
    for label, other in samples.layouts(3, 4, 96):
        yield Case(label, (other, weight, bias, eps))
    yield Case("no bias, and a strided weight", (x, samples.random(192)[::2], None, 0))
    yield Case("no weight", (x, None, bias, eps))
    yield Case("no parameters", (x, None, None, eps))
    if samples.dtype.itemsize == 2:
        wide = samples.of(torch.float32)
        yield Case("float32 parameters", (x, wide.random(96), wide.random(96), eps))
        yield Case("a float32 bias", (x, weight, wide.random(96), eps))
    far = {2: 100, 4: 1e4, 8: 1e9}[samples.dtype.itemsize]
    yield Case("a mean that dwarfs the spread", (x + far, weight, bias, eps))
    x = x.clone()
    x[0], x[1] = 0, 3
    x[2] *= 3e-3  # where eps is as large as the variance
    x[3] *= 1e4  # whose squares do not fit in float16
    x[4, 0] = 1000
    yield Case("flat, quiet and loud rows", (x.clamp(-6e4, 6e4), weight, bias, eps))
    x[6, 3], x[8, -1] = math.nan, math.inf
    yield Case("NaN and infinity", (x[5:], weight, bias, eps))


def _workloads() -> Iterator[Workload]:
    for device, shape, dtype in [
        ("cuda", (32768, 4096), torch.bfloat16),
        ("cuda", (32768, 768), torch.bfloat16),
        ("cuda", (32768, 1600), torch.float32),
        ("cpu", (4096, 4096), torch.float32),
    ]:
        forward = Workload(device, shape, dtype, _arguments)
        yield from (forward, replace(forward, backward=True))
    yield Workload("cuda", (2048, 50257), torch.bfloat16, _arguments)


_INPUTS = "Tensor x, Tensor? weight, Tensor? bias, Scalar eps"
_SAVED = "Tensor x, Tensor? weight, Tensor stats, Tensor grad"
_AS_IN_PYTORCH: dict[str, Any] = {"autocast": "float32", "autocast_as": "layer_norm"}
_BATCHING = Batching(shared=("weight", "bias"))
_SECOND_ORDER = by_autograd(_grad_formula_from_stats, constants=("stats",))
LAYER_NORM: Operator = declare(
    Operator(
        "layer_norm",
        f"({_INPUTS}) -> Tensor",
        infer_norm,
        reference=_reference,
        terms=_terms,
        gradient=Gradient(_from_inputs, saves=("x", "weight", "bias"), terms=_gradient_terms),
        flops_per_element=7,
        cases=_cases,
        workloads=tuple(_workloads()),
        peers={
            "flag_gems": lambda gems, x, *rest: gems.layer_norm(x, x.shape[-1:], *rest)[0],
            "liger_kernel.ops.layer_norm": lambda liger, *a: liger.LigerLayerNormFunction.apply(*a),
        },
        # The gradient has two rows of float32 partial sums for each of up to 1024 blocks.
        scratch_allowance=lambda x, *_: 8192 * x.shape[-1],
        batching=_BATCHING,
        **_AS_IN_PYTORCH,
    ),
    __name__,
)
WITH_STATS: Operator = declare(
    Operator(
        "layer_norm.stats",
        f"({_INPUTS}) -> (Tensor, Tensor)",
        lambda x, *rest: [infer_norm(x, *rest), infer_stats(x)],
        output_names=("out", "stats"),
        gradient=Gradient(_from_stats, saves=("x", "weight", "stats")),
        batching=_BATCHING,
        **_AS_IN_PYTORCH,
    ),
    __name__,
)
GRAD: Operator = declare(
    Operator(
        "layer_norm_grad",
        f"({_SAVED}) -> Tensor",
        _infer_grad,
        output_names=("dx",),
        gradient=_SECOND_ORDER,
        batching=_BATCHING,
    ),
    __name__,
)
AFFINE_GRAD: Operator = declare(
    Operator(
        "layer_norm_grad.affine",
        f"({_SAVED}, ScalarType dtype) -> (Tensor, Tensor, Tensor)",
        _infer_affine_grad,
        output_names=("dx", "dweight", "dbias"),
        gradient=_SECOND_ORDER,
    ),
    __name__,
)
