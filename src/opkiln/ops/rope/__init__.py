"""rope: rotary position embeddings, which turn each pair of features by an angle from a table.

A pair (a, b) becomes (a cos - b sin, b cos + a sin), where each side has its own table entries.
The gradient of x is the transposed map, and needs only the tables. So where those need no gradient
themselves, as is usual, a call goes to the overload `fixed_tables`, which does not save x.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opkiln.core import torch_private
from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator, Terms, Workload
from opkiln.core.errors import OpkilnError
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense_like
from opkiln.dispatch import call, declare
from opkiln.ops.common.arguments import promoted_dtype
from opkiln.ops.common.double_backward import by_autograd, vjp
from opkiln.ops.common.gradients import broadcast_terms, is_for_training, sum_to_shape


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    /,
    interleaved: bool = False,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x * cos + turn(x) * sin`, where `turn` maps the halves (a, b) of a row to (-b, a).

    With `interleaved`, it does so to each neighbouring pair. The tables broadcast to x. If they are
    narrower than x they turn only its first columns, and the others pass through.
    """
    tensors, op = (x, cos, sin), ROPE
    # Under torch.func, a tensor may need a gradient without saying so.
    if is_for_training(tensors, out) and not torch_private.are_transforms_active():
        op = ROPE if is_for_training((cos, sin), out) else FIXED_TABLES
    return call(op, tensors, (), (interleaved,), backend, variant, out)


def _infer(x: TensorInfo, cos: TensorInfo, sin: TensorInfo, interleaved: bool) -> TensorInfo:
    pairs = (zip(table.shape[-2::-1], x.shape[-2::-1], strict=False) for table in (cos, sin))
    if not (x.rank and cos.rank and sin.rank) or cos.shape[-1] != sin.shape[-1]:
        problem = "each must have a last dimension, and the tables the same one"
    elif cos.shape[-1] % 2 or cos.shape[-1] > x.shape[-1]:
        problem = "the tables' width must be even, and at most that of x"
    elif max(cos.rank, sin.rank) > x.rank or any(a != 1 and a != b for p in pairs for a, b in p):
        problem = "the tables' other dimensions must broadcast to those of x"
    else:
        return dense_like(x.shape, torch.promote_types(promoted_dtype(x, cos), sin.dtype), x)
    raise OpkilnError(f"{problem}, got x {x.shape}, cos {cos.shape} and sin {sin.shape}")


def _infer_grad(grad: TensorInfo, *arguments: Any) -> TensorInfo:
    *others, dtype = arguments
    if dtype not in GRAD.dtypes:
        raise OpkilnError(f"dtype must be that of x, got {dtype}")
    return dense_like(_infer(grad, *others).shape, dtype, grad)


def _infer_tables_grad(grad: TensorInfo, x: TensorInfo, interleaved: bool) -> list[TensorInfo]:
    if grad.shape != x.shape:
        raise OpkilnError(f"grad must have the shape of x, got {grad.shape} and {x.shape}")
    return [_infer(grad, x, x, interleaved)] * 2


def _gradient(b: Backward) -> list[Tensor | None]:
    (grad,), (cos, sin, *x) = b.grads, b.saved
    dx = b.run(GRAD, grad, cos, sin, *b.attributes, b.dtypes[0]) if b.needed[0] else None
    if not any(b.needed[1:]):
        return [dx, None, None]
    if not x:
        raise OpkilnError("rope: the overload fixed_tables has no gradient for cos and sin")
    turned = (each[..., : cos.shape[-1]] for each in (grad, *x))
    products = zip(
        b.run(TABLES_GRAD, *turned, *b.attributes), b.shapes[1:], b.needed[1:], strict=True
    )
    return [dx, *(sum_to_shape(b, p, shape) if needed else None for p, shape, needed in products)]


def _turn(x: Tensor, interleaved: bool) -> Tensor:
    if interleaved:
        return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1)


def _with_rest(turned: Tensor, x: Tensor) -> Tensor:
    width = turned.shape[-1]
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def _reference(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    first = x[..., : cos.shape[-1]]
    return _with_rest(first * cos + _turn(first, interleaved) * sin, x)


def _grad_formula(grad: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, _: torch.dtype) -> Any:
    """The map is linear in x, so any x gives the same gradient."""
    return vjp(lambda x: _reference(x, cos, sin, interleaved), [torch.zeros_like(grad)], [grad])


def _terms(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Terms:
    first = x[..., : cos.shape[-1]]
    return Terms(_with_rest((first * cos).abs() + (_turn(first, interleaved) * sin).abs(), x.abs()))


def _gradient_terms(
    g: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
) -> list[Terms]:
    own, first = g[..., : cos.shape[-1]], x[..., : cos.shape[-1]]
    of_x = _with_rest((own * cos).abs() + _turn(own * sin, interleaved).abs(), g.abs())
    sizes = (own * first).abs(), (own * _turn(first, interleaved)).abs()
    # The terms of a table's gradient are stored before they are summed.
    of_tables = map(broadcast_terms, sizes, (cos, sin))
    return [Terms(of_x), *(t._replace(stored=t.size / 4) for t in of_tables)]


def _cases(samples: Samples) -> Iterator[Case]:
    def case(label: str, x: Tensor, tables: Shape, interleaved: bool = False) -> Case:
        label += ", interleaved" * interleaved
        return Case(label, (x, samples.random(*tables), samples.random(*tables), interleaved))

    for interleaved in (False, True):
        for shape, tables in [
            ((2, 4, 9, 64), (9, 64)),
            ((2, 9, 6, 80), (2, 9, 1, 32)),
            ((3, 5, 13), (3, 5, 6)),
        ]:
            yield case(
                f"shape {shape}, tables {tables}", samples.random(*shape), tables, interleaved
            )
    for shape, tables in [((0, 4, 8), (4, 8)), ((3, 8), (0,)), ((2,), (2,))]:
        yield case(f"shape {shape}, tables {tables}", samples.random(*shape), tables)
    for label, x in samples.layouts(4, 5, 32):
        yield case(label, x, (5, 32))
    x, cos = samples.random(2, 9, 4, 64).transpose(1, 2), samples.shifted(9, 64)
    yield Case("heads side by side, unlike tables", (x, cos, samples.random(2, 1, 1, 64), False))
    if samples.dtype.itemsize == 2:
        wide = samples.of(torch.float32)
        yield Case("float32 tables", (x, wide.random(9, 32), wide.random(9, 32), False))
    yield case("NaN and infinity", samples.non_finite()[:128].view(4, 32), (16,))


def _workload(device: str, shape: Shape, dtype: torch.dtype, note: str = "") -> Workload:
    def arguments(samples: Samples, shape: Shape) -> tuple[Any, ...]:
        tables = (*shape[-2:-1], 2 * (shape[-1] // (5 if note == "partly turned" else 2)))
        both = samples.random(*tables), samples.random(*tables)
        return samples.random(*shape), *both, note == "interleaved"

    return Workload(device, shape, dtype, arguments, note)


_SCHEMA = "(Tensor x, Tensor cos, Tensor sin, bool interleaved) -> Tensor"
_BATCHING = Batching(broadcasts=True)
ROPE: Operator = declare(
    Operator(
        "rope",
        _SCHEMA,
        _infer,
        reference=_reference,
        terms=_terms,
        gradient=Gradient(_gradient, saves=("cos", "sin", "x"), terms=_gradient_terms),
        in_place=True,
        flops_per_element=3,
        cases=_cases,
        workloads=(
            _workload("cuda", (4, 32, 4096, 128), torch.bfloat16),
            _workload("cuda", (4, 32, 4096, 128), torch.float32, "interleaved"),
            _workload("cuda", (8, 32, 2048, 80), torch.bfloat16, "partly turned"),
            _workload("cpu", (1, 32, 512, 128), torch.float32),
        ),
        batching=_BATCHING,
    ),
    __name__,
)
FIXED_TABLES: Operator = declare(
    Operator(
        "rope.fixed_tables",
        _SCHEMA,
        _infer,
        gradient=Gradient(_gradient, saves=("cos", "sin")),
        batching=_BATCHING,
    ),
    __name__,
)
GRAD: Operator = declare(
    Operator(
        "rope_grad",
        "(Tensor grad, Tensor cos, Tensor sin, bool interleaved, ScalarType dtype) -> Tensor",
        _infer_grad,
        gradient=by_autograd(_grad_formula),
        batching=_BATCHING,
    ),
    __name__,
)
TABLES_GRAD: Operator = declare(
    Operator(
        "rope_grad.tables",
        "(Tensor grad, Tensor x, bool interleaved) -> (Tensor, Tensor)",
        _infer_tables_grad,
        output_names=("of_cos", "of_sin"),
        gradient=by_autograd(lambda g, x, interleaved: (g * x, g * _turn(x, interleaved))),
        batching=Batching(),
    ),
    __name__,
)
