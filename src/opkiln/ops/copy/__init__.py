"""copy and reshape. Where the two sides run along different dimensions, they are a transpose."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opkiln.backends import resolve_backend
from opkiln.core.contract import Backward, Batching, Case, Gradient, Operator
from opkiln.core.dtypes import EVERY_DTYPE
from opkiln.core.errors import OpkilnError
from opkiln.core.registry import candidates
from opkiln.core.samples import Samples
from opkiln.core.tensors import Shape, TensorInfo, dense
from opkiln.dispatch import call, declare, foreign
from opkiln.ops.common.arguments import integers
from opkiln.ops.common.pointwise import like_input, on_both, one_tensor, unary_cases


def copy(
    x: Tensor,
    /,
    *,
    backend: str | None = None,
    variant: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A copy with every bit kept, as `torch.clone`. With `out=`, any strides to any strides."""
    return call(COPY, (x,), (), (), backend, variant, out)


def reshape(
    x: Tensor,
    /,
    shape: Sequence[int] | int,
    *,
    backend: str | None = None,
    variant: str | None = None,
) -> Tensor:
    """As `torch.reshape`: a view where the strides allow, else a copy. One size may be -1."""
    sizes = integers("reshape", "shape", shape)
    if isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested:
        as_view = (
            _as_view if torch.compiler.is_compiling() or type(x) is not Tensor else _remembered
        )
        if (resolved := as_view(x.shape, x.stride(), sizes)) is not None:
            if (backend, variant) != (None, None) and not torch.compiler.is_compiling():
                candidates(RESHAPE, resolve_backend(backend, x.device, "reshape"), variant)
            return x.view(resolved)
    elif foreign.is_foreign(x):
        return foreign.through_tensors(
            "reshape", lambda own, _: reshape(own[0], sizes, backend=backend, variant=variant), (x,)
        )
    return call(RESHAPE, (x,), (), (sizes,), backend, variant)


def _resolved(old: Shape, new: Shape) -> Shape | None:
    """Return `new` with its -1 worked out, or None if it cannot hold the elements of `old`."""
    count, known = math.prod(old), math.prod([size for size in new if size != -1])
    unknowns = len([size for size in new if size == -1])
    if any(size < -1 for size in new) or unknowns > 1:
        return None
    if unknowns == 0:
        return new if known == count else None
    if known == 0 or count % known != 0:
        return None
    return tuple([count // known if size == -1 else size for size in new])


def _as_view(old: Shape, strides: Shape, sizes: Shape) -> Shape | None:
    """Return the new shape if a view can have it: each gap in memory must fall on a boundary."""
    new = _resolved(tuple(old), sizes)
    if new is None or math.prod(old) == 0:
        return new
    boundaries = [math.prod(new[dim:]) for dim in range(len(new))]
    count, expected = 1, 0
    for dim in reversed(range(len(old))):
        if old[dim] == 1:
            continue
        if count > 1 and strides[dim] != expected and not any(count == b for b in boundaries):
            return None
        count, expected = count * old[dim], strides[dim] * old[dim]
    return new


_remembered = functools.lru_cache(maxsize=1024)(_as_view)


def _infer_reshape(x: TensorInfo, shape: Shape) -> TensorInfo:
    if (resolved := _resolved(x.shape, shape)) is None:
        raise OpkilnError(
            f"shape {shape} cannot hold the {x.numel} elements of shape {x.shape}; "
            "the sizes must multiply to that, and at most one may be -1"
        )
    return dense(resolved, x.dtype)


def reshaped(b: Backward, x: Tensor, shape: Shape) -> Tensor:
    """`reshape`, for a gradient rule."""
    can_view = x.is_contiguous() or _as_view(x.shape, x.stride(), shape) is not None
    return x.view(shape) if can_view else b.run(RESHAPE, x, shape)


def _reshape_cases(samples: Samples) -> Iterator[Case]:
    for label, x in samples.layouts(40, 3, 48):
        yield Case(label, (x, (-1, 20)))
    yield Case("empty", (samples.random(0, 4), (2, 0)))
    yield Case("to 0-d", (samples.random(1, 1), ()))


def _heads_last(samples: Samples, shape: Shape) -> tuple[Tensor, Shape]:
    """Merging attention heads: the reshape that models cannot get as a view."""
    x = samples.random(*shape)
    return (x.transpose(-3, -2) if x.dim() > 2 else x), (-1,)


COPY = declare(
    Operator(
        "copy",
        "(Tensor x) -> Tensor",
        like_input,
        dtypes=EVERY_DTYPE,
        reference=torch.clone,
        gradient=Gradient(lambda b: b.grads),
        in_place=True,
        cases=unary_cases,
        workloads=on_both(one_tensor(), (2**27,)),
        batching=Batching(),
    ),
    __name__,
)
# The registered operator always copies, since a schema cannot say "sometimes a view".
RESHAPE: Operator = declare(
    Operator(
        "reshape",
        "(Tensor x, SymInt[] shape) -> Tensor",
        _infer_reshape,
        dtypes=EVERY_DTYPE,
        reference=torch.reshape,
        gradient=Gradient(lambda b: [reshaped(b, b.grads[0], b.shapes[0])]),
        cases=_reshape_cases,
        workloads=on_both(_heads_last, (8, 32, 4096, 128), torch.bfloat16, (2, 8, 256, 64)),
    ),
    __name__,
)
