"""relu, leaky_relu, sigmoid, silu, gelu and clip."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.errors import OpkilnError, unknown_name
from opkiln.core.samples import Samples
from opkiln.core.tensors import TensorInfo, dense_like
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import check_alike
from opkiln.ops.common.double_backward import by_autograd, vjp
from opkiln.ops.common.pointwise import like_input, on_both, one_tensor, unary_cases


def relu(
    x: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`max(x, 0)`. NaN passes through, and the gradient at 0 is 0."""
    return call(RELU, (x,), (), (), backend, variant, out)


def leaky_relu(
    x: Tensor,
    /,
    negative_slope: float = 0.01,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`. The gradient at 0 is the slope."""
    return call(LEAKY_RELU, (x,), (negative_slope,), (), backend, variant, out)


def sigmoid(
    x: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return call(SIGMOID, (x,), (), (), backend, variant, out)


def silu(
    x: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x * sigmoid(x)`."""
    return call(SILU, (x,), (), (), backend, variant, out)


def gelu(
    x: Tensor,
    /,
    approximate: str = "none",
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x` times the standard normal distribution function at `x`, or its `"tanh"` approximation."""
    if approximate == "none":
        return call(GELU, (x,), (), (), backend, variant, out)
    if approximate == "tanh":
        return call(GELU_TANH, (x,), (), (), backend, variant, out)
    raise unknown_name("value of approximate", approximate, ("none", "tanh"), "gelu")


def clip(
    x: Tensor,
    /,
    min: float | None = None,
    max: float | None = None,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x` held between two numbers, as `torch.clamp`. The gradient on a bound is 1."""
    if min is None and max is None:
        raise OpkilnError("clip: min and max are both None; give at least one of them")
    bounds = (-math.inf if min is None else min, math.inf if max is None else max)
    return call(CLIP, (x,), bounds, (), backend, variant, out)


def _infer(x: TensorInfo, *scalars: complex) -> TensorInfo:
    if any(isinstance(scalar, complex) for scalar in scalars):
        raise OpkilnError("its numbers must be real, got a complex one")
    return like_input(x)


def _infer_grad(grad: TensorInfo, saved: TensorInfo, *_: Any) -> TensorInfo:
    check_alike(grad, saved)
    return dense_like(saved.shape, saved.dtype, saved, grad)


def _cases(*settings: tuple[float, ...]) -> Callable[[Samples], Iterator[Case]]:
    """The first setting of the scalars meets every layout, and each meets the special values."""

    def cases(samples: Samples) -> Iterator[Case]:
        yield from unary_cases(samples, *settings[0])
        for scalars in settings:
            yield Case(f"extremes {scalars}", (samples.extremes(), *scalars))
            yield Case(f"NaN and infinity {scalars}", (samples.non_finite(), *scalars))

    return cases


def _activation(
    name: str,
    scalars: str = "",
    *,
    reference: Callable[..., Tensor],
    from_output: Callable[[Tensor, Tensor], Tensor] | None = None,
    gradient_terms: Callable[..., list[Terms]] | None = None,
    terms: Callable[..., Terms] = lambda x, *_: Terms(),
    **contract: Any,
) -> tuple[Operator, Operator]:
    """Declare the operator `name`, which may be an overload, and its gradient.

    `from_output` is the formula of a gradient that reads the result and not x.
    """

    def from_input(grad: Tensor, x: Tensor, *scalars: float) -> Any:
        return vjp(lambda x: reference(x, *scalars), [x], [grad])

    base, dot, overload = name.partition(".")
    saved = "y" if from_output else "x"
    grad = Operator(
        f"{base}_grad{dot}{overload}",
        f"(Tensor grad, Tensor {saved}{scalars}) -> Tensor",
        _infer_grad,
        gradient=by_autograd(from_output or from_input),
        batching=Batching(),
    )
    gradient = Gradient(
        lambda b: [b.run(grad, *b.grads, *b.saved, *b.attributes)],
        saves=("out" if from_output else "x",),
        terms=gradient_terms,
    )
    schema = f"(Tensor x{scalars}) -> Tensor"
    op = Operator(
        name,
        schema,
        _infer,
        reference=reference,
        terms=terms,
        gradient=gradient,
        in_place=True,
        batching=Batching(),
        **contract,
    )
    return declare(op, __name__), declare(grad, __name__)


def _gelu_cases(samples: Samples) -> Iterator[Case]:
    yield from unary_cases(samples)
    # Past this size, the float64 reference overflows in the cube of x.
    largest = min(1e100, torch.finfo(samples.dtype).max)
    yield Case("extremes", (samples.extremes().clamp(-largest, largest),))
    yield Case("NaN and infinity", (samples.non_finite(),))


def _gelu(name: str, approximate: str) -> tuple[Operator, Operator]:
    arguments = one_tensor()
    return _activation(
        name,
        reference=partial(F.gelu, approximate=approximate),
        public=partial(gelu, approximate=approximate),
        terms=lambda x: Terms(x.abs()),
        gradient_terms=lambda g, x: [Terms(g.abs() * (1 + x.abs().clamp(max=40)))],
        flops_per_element=8,
        cases=_gelu_cases,
        workloads=tuple(
            Workload(device, shape, dtype, arguments, name.partition(".")[2], backward)
            for device, shape, dtype, backward in [
                ("cuda", (2**27,), torch.bfloat16, False),
                ("cuda", (2**27,), torch.bfloat16, True),
                ("cuda", (50_000_000,), torch.float32, False),
                ("cpu", (2**18,), torch.float32, False),
            ]
        ),
        peers={"flag_gems": lambda gems, x: gems.gelu(x, approximate=approximate)},
    )


def _clip_reference(x: Tensor, low: float, high: float) -> Tensor:
    clamped = torch.clamp(x, low, high)
    # Versions of PyTorch differ on the gradient at a bound, so spell ours out.
    return (
        torch.where((x >= low) & (x <= high), x, clamped.detach()) if x.requires_grad else clamped
    )


RELU, RELU_GRAD = _activation(
    "relu",
    from_output=lambda grad, y: grad.masked_fill(y <= 0, 0),
    reference=torch.relu,
    flops_per_element=1,
    cases=_cases(()),
    workloads=on_both(one_tensor(), (25_000_000,)),
    peers={"flag_gems": lambda gems, x: gems.relu(x)},
)
LEAKY_RELU, LEAKY_RELU_GRAD = _activation(
    "leaky_relu",
    ", Scalar negative_slope",
    reference=F.leaky_relu,
    flops_per_element=2,
    cases=_cases((0.01,), (-0.5,)),
    workloads=on_both(one_tensor(0.01), (50_000_000,)),
)
SIGMOID, SIGMOID_GRAD = _activation(
    "sigmoid",
    from_output=lambda grad, y: grad * y * (1 - y),
    reference=torch.sigmoid,
    # An error in the last place of x is x times as large, relatively, in exp(x).
    terms=lambda x: Terms(torch.sigmoid(x) * (1 + x.clamp(-800, 0).abs())),
    gradient_terms=lambda g, x: [Terms(g.abs(), stored=g.abs() * torch.sigmoid(x))],
    flops_per_element=4,
    cases=_cases(()),
    workloads=on_both(one_tensor(), (50_000_000,)),
    peers={"flag_gems": lambda gems, x: gems.sigmoid(x)},
)
SILU, SILU_GRAD = _activation(
    "silu",
    reference=F.silu,
    terms=lambda x: Terms(x.abs()),
    gradient_terms=lambda g, x: [Terms(g.abs() * (1 + x.abs().clamp(max=40)))],
    flops_per_element=5,
    cases=_cases(()),
    workloads=on_both(one_tensor(), (2**27,), torch.bfloat16),
    peers={"flag_gems": lambda gems, x: gems.silu(x)},
)
GELU, GELU_GRAD = _gelu("gelu", "none")
GELU_TANH, GELU_TANH_GRAD = _gelu("gelu.tanh", "tanh")
CLIP, CLIP_GRAD = _activation(
    "clip",
    ", Scalar min, Scalar max",
    reference=_clip_reference,
    flops_per_element=2,
    cases=_cases((-1.0, 2.0), (-3, 12), (-math.inf, 1.0), (2.0, -1.0), (math.nan, 1.0)),
    workloads=on_both(one_tensor(-0.5, 1.0), (50_000_000,)),
    peers={"flag_gems": lambda gems, x, low, high: gems.clamp(x, low, high)},
)
OPERATORS = (
    *(RELU, LEAKY_RELU, SIGMOID, SILU, GELU, GELU_TANH, CLIP),
    *(RELU_GRAD, LEAKY_RELU_GRAD, SIGMOID_GRAD, SILU_GRAD, GELU_GRAD, GELU_TANH_GRAD, CLIP_GRAD),
)
