"""max_pool2d.

It has three overloads, which differ in what they say of where each maximum was: nothing; PyTorch's
int64 `indices` into the plane; or `taps`, one byte that counts cells of the window. Taps are all
that the gradient needs, at an eighth of the memory.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare
from opkiln.dispatch.subclasses import has_own_meaning
from opkiln.ops.common.arguments import check_alike, integers
from opkiln.ops.common.double_backward import by_autograd
from opkiln.ops.max_pool2d.window import MOST_TAPS, Window

Pair = int | Sequence[int]
_SETTINGS = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"


def max_pool2d(
    x: Tensor,
    /,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> Any:
    """As `torch.nn.functional.max_pool2d`. With `return_indices` the result and `out` are pairs.

    The first of equal cells wins, and NaN beats everything. A dilated window that misses the
    input gives -inf and the index -1. The output keeps a channels-last layout.
    """
    options = window_options(kernel_size, stride, padding, dilation, ceil_mode)
    if return_indices:
        return tuple(call(WITH_INDICES, (x,), (), options, backend, variant, out))
    needs_grad = isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()
    if out is None and needs_grad and not has_own_meaning(x):
        return call(_with_winners(options[0]), (x,), (), options, backend, variant)[0]
    return call(MAX_POOL2D, (x,), (), options, backend, variant, out)


def window_options(
    kernel_size: Pair, stride: Pair | None, padding: Pair, dilation: Pair, ceil_mode: bool
) -> tuple[Any, ...]:
    """Return the options with the schema's types."""
    size = _pair("kernel_size", kernel_size)
    step = size if stride is None or stride in ((), []) else _pair("stride", stride)
    return size, step, _pair("padding", padding), _pair("dilation", dilation), ceil_mode


def _pair(name: str, value: Pair) -> Shape:
    if type(value) is int:
        return (value, value)
    values = integers("max_pool2d", name, value)
    return values * 2 if len(values) == 1 else values


def _with_winners(size: Shape) -> Operator:
    return WITH_TAPS if math.prod(size) <= MOST_TAPS else WITH_INDICES


def _infer(x: TensorInfo, *options: Any) -> TensorInfo:
    if x.rank not in (3, 4) or 0 in x.shape[-3:]:
        raise OpkilnError(
            f"x must be (C, H, W) or (N, C, H, W), with only N allowed to be 0; got {x.shape}"
        )
    shape = (*x.shape[:-2], *Window(*options).checked_output(x.shape[-2:]))
    return dense(shape, x.dtype, (0, 2, 3, 1) if _is_channels_last(x) else None)


def _is_channels_last(x: TensorInfo) -> bool:
    if x.rank != 4 or x.has_layout("contiguous"):
        return False
    _, channel, row, column = x.strides
    return 0 < channel <= column and channel <= row


def _infer_with(winners: torch.dtype) -> Callable[..., list[TensorInfo]]:
    def infer(x: TensorInfo, *options: Any) -> list[TensorInfo]:
        y = _infer(x, *options)
        if winners == torch.uint8 and math.prod(options[0]) > MOST_TAPS:
            raise OpkilnError(f"taps need a window of at most {MOST_TAPS} cells, got {options[0]}")
        return [y, TensorInfo(y.shape, y.strides, winners)]

    return infer


def _infer_grad(grad: TensorInfo, winners: TensorInfo, shape: Shape, *options: Any) -> TensorInfo:
    check_alike(grad, _infer(dense(shape, grad.dtype), *options))
    if winners.shape != grad.shape or winners.dtype not in (torch.uint8, torch.int64):
        raise OpkilnError(f"winners must be taps or indices of shape {grad.shape}")
    return dense(shape, grad.dtype, (0, 2, 3, 1) if _is_channels_last(winners) else None)


def _grad_formula(grad: Tensor, winners: Tensor, shape: Shape, *options: Any) -> Tensor:
    """A window that has no winner sends its gradient to one more cell, which is dropped."""
    window, cells = Window(*options), shape[-2] * shape[-1]
    indices, has_winner = winners.long(), winners >= 0
    if winners.dtype == torch.uint8:
        taps, has_winner = (
            (indices // window.size[1], indices % window.size[1]),
            winners < MOST_TAPS,
        )
        row, column = (
            torch.arange(n, device=grad.device).view(view) * stride - padding + tap * dilation
            for tap, n, view, stride, padding, dilation in zip(
                taps, grad.shape[-2:], ((-1, 1), (-1,)), *window[1:4], strict=True
            )
        )
        indices = row * shape[-1] + column
    flat, places = grad.new_zeros(*shape[:-2], cells + 1), indices.where(has_winner, cells)
    return flat.scatter_add(-1, places.flatten(-2), grad.flatten(-2))[..., :-1].reshape(shape)


def _from_winners(b: Backward) -> list[Tensor]:
    return [b.run(GRAD, b.grads[0], b.saved[-1], *b.shapes, *b.attributes)]


def _from_input(b: Backward) -> list[Tensor]:
    """Only `torch.ops` callers come here; `max_pool2d` itself saves the winners."""
    _, winners = b.run(_with_winners(b.attributes[0]), *b.saved, *b.attributes)
    return [b.run(GRAD, *b.grads, winners, *b.shapes, *b.attributes)]


def _reference(x: Tensor, *options: Any, **keywords: bool) -> Any:
    # The oracle avoids PyTorch's channels-last CUDA kernel, whose index for all -inf differs.
    return F.max_pool2d(x.contiguous() if x.dtype == torch.float64 else x, *options, **keywords)


def _with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    return _reference(x, *options, return_indices=True)


def _with_taps(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    (y, indices), window = _with_indices(x, *options), Window(*options)
    down, across = (
        (cell - torch.arange(n, device=x.device).view(view) * stride + padding) // dilation
        for cell, n, view, stride, padding, dilation in zip(
            (indices // x.shape[-1], indices % x.shape[-1]),
            y.shape[-2:],
            [(-1, 1), (-1,)],
            *window[1:4],
            strict=True,
        )
    )
    return y, (down * window.size[1] + across).to(torch.uint8)


def _gradient_terms(g: Tensor, x: Tensor, *options: Any) -> list[Terms]:
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        (size,) = torch.autograd.grad(_reference(x, *options), x, g.abs())
    return [Terms(size, math.prod(options[0]))]


def _cost(backward: bool, x: Tensor, *options: Any) -> tuple[int, int] | None:
    outputs = _infer(TensorInfo.of(x), *options).numel
    return (x.nbytes + outputs * (x.itemsize + 1), outputs) if backward else None


def _settings(
    size: Pair, stride: Pair, padding: Pair = 0, dilation: Pair = 1, ceil: bool = False
) -> tuple[Any, ...]:
    return (*(_pair("", each) for each in (size, stride, padding, dilation)), ceil)


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def _cases(samples: Samples) -> Iterator[Case]:
    usual = _settings(3, 2, 1)
    yield Case("no batch", (samples.random(0, 2, 8, 8), *usual))
    for shape, settings in [
        ((2, 8, 24, 32), usual),
        ((2, 3, 23, 37), usual),
        ((3, 9, 300), _settings(2, 2, ceil=True)),
        ((1, 8, 11, 12), _settings(5, 1, 2)),
        ((1, 8, 10, 7), _settings((2, 3), (3, 1), (1, 0), ceil=True)),
        ((2, 2, 13, 14), _settings(3, 2, 1, 2)),
    ]:
        x = samples.random(*shape)
        yield Case(f"shape {shape}, {settings}", (x, *settings))
        if len(shape) == 4:
            yield Case(f"channels last {shape}, {settings}", (_channels_last(x), *settings))
    for label, x in samples.layouts(2, 3, 9, 16):
        yield Case(label, (x, *usual))
    ties = samples.random(2, 8, 24, 32).round()
    special = ties.where(ties.abs() < 1, ties * math.inf).where(ties < 2, math.nan)
    special[0, 0] = -math.inf
    for label, x in [("ties", ties), ("NaN and infinity", special)]:
        yield Case(label, (x, *usual))
        yield Case(f"{label}, channels last", (_channels_last(x), *usual))
    yield Case("all -inf, dilated", (special[:1, :1], *_settings(3, 2, 1, 2)))


def _stem(
    layout: Callable[[Tensor], Tensor] = lambda x: x,
) -> Callable[[Samples, Shape], tuple[Any, ...]]:
    """Make the arguments of the pool at the start of a ResNet."""
    return lambda samples, shape: (layout(samples.random(*shape)), *_settings(3, 2, 1))


def _overload(name: str, returns: str, infer: Callable[..., Any], **contract: Any) -> Operator:
    op = Operator(
        name,
        f"(Tensor x, {_SETTINGS}) -> {returns}",
        infer,
        terms=lambda *_: Terms(),
        flops_per_element=2,
        batching=Batching(),
        cost=_cost,
        cases=_cases,
        **contract,
    )
    return declare(op, __name__)


_STEM, _FEW = (128, 64, 112, 112), (4, 64, 112, 112)
_SAVES_WINNERS = Gradient(_from_winners, saves=("winners",), terms=_gradient_terms)
MAX_POOL2D = _overload(
    "max_pool2d",
    "Tensor",
    _infer,
    reference=_reference,
    gradient=Gradient(_from_input, saves=("x",), terms=_gradient_terms),
    workloads=(
        Workload("cuda", _STEM, torch.float32, _stem(), "3/2/1"),
        Workload("cuda", _STEM, torch.bfloat16, _stem(_channels_last), "3/2/1, channels last"),
        Workload("cuda", _STEM, torch.float32, _stem(), "3/2/1", backward=True),
        Workload("cpu", (16, 64, 112, 112), torch.float32, _stem(), "3/2/1"),
        Workload("bang", _FEW, torch.float32, _stem(), "3/2/1"),
        Workload("bang", _FEW, torch.float16, _stem(_channels_last), "3/2/1, channels last"),
        Workload("bang", (1, 2, 1024, 1024), torch.float32, _stem(), "3/2/1"),
        Workload("bang", _FEW, torch.float32, _stem(), "3/2/1", backward=True),
    ),
)
WITH_INDICES: Operator = _overload(
    "max_pool2d.indices",
    "(Tensor, Tensor)",
    _infer_with(torch.int64),
    reference=_with_indices,
    gradient=_SAVES_WINNERS,
    output_names=("out", "winners"),
    public=functools.partial(max_pool2d, return_indices=True),
    workloads=tuple(
        Workload(device, shape, torch.float32, _stem(), "3/2/1, with indices")
        for device, shape in (("cuda", _STEM), ("bang", _FEW))
    ),
    peers={"flag_gems": lambda gems, x, *options: gems.max_pool2d_with_indices(x, *options)},
)
WITH_TAPS: Operator = _overload(
    "max_pool2d.taps",
    "(Tensor, Tensor)",
    _infer_with(torch.uint8),
    reference=_with_taps,
    gradient=_SAVES_WINNERS,
    output_names=("out", "winners"),
)
GRAD: Operator = declare(
    Operator(
        "max_pool2d_grad",
        f"(Tensor grad, Tensor winners, SymInt[] shape, {_SETTINGS}) -> Tensor",
        _infer_grad,
        dtypes=(*MAX_POOL2D.dtypes, torch.uint8, torch.int64),
        gradient=by_autograd(_grad_formula),
    ),
    __name__,
)
FORWARD = (MAX_POOL2D, WITH_INDICES, WITH_TAPS)
