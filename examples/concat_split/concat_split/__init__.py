"""concat and split: a list of tensors in, and a list out. Each is the other's gradient."""

import itertools

import torch

from opkiln import OpkilnError
from opkiln import authoring as oa


def concat(tensors, /, dim=0, *, backend=None, variant=None, out=None):
    """As `torch.cat`."""
    if not tensors:
        raise OpkilnError("concat: there are no tensors")
    return oa.call(CONCAT, tuple(tensors), (), (dim,), backend, variant, out)


def split(x, /, sizes, dim=0, *, backend=None, variant=None):
    """As `torch.split` with a list of sizes, but the parts are copies."""
    return list(oa.call(SPLIT, (x,), (), (tuple(sizes), dim), backend, variant))


def _resized(shape, dim, size):
    return (*shape[:dim], size, *shape[dim + 1 :])


def _infer_concat(tensors, dim):
    first, dim = tensors[0], oa.checked_dim(dim, tensors[0])
    for x in tensors:
        if (x.dtype, x.rank, _resized(x.shape, dim, 0)) != (
            first.dtype,
            first.rank,
            _resized(first.shape, dim, 0),
        ):
            raise OpkilnError(f"the dtypes must match, and the shapes outside dim {dim}")
    return oa.dense(_resized(first.shape, dim, sum(x.shape[dim] for x in tensors)), first.dtype)


def _infer_split(x, sizes, dim):
    dim = oa.checked_dim(dim, x)
    if sum(sizes) != x.shape[dim] or not sizes or min(sizes) < 0:
        raise OpkilnError(f"the sizes {sizes} must add up to {x.shape[dim]}")
    return [oa.dense(_resized(x.shape, dim, size), x.dtype) for size in sizes]


def _places(whole, parts, dim):
    """Each part, and the view of the whole where it belongs."""
    starts = itertools.accumulate((part.info.shape[dim] for part in parts), initial=0)
    return [(part, whole.from_index(dim, at)) for part, at in zip(parts, starts, strict=False)]


def _concat_copies(call, views):
    return [(part.info.shape, to, part) for part, to in _places(views[0], views[1:], *call.options)]


def _split_copies(call, views):
    places = _places(views[-1], views[:-1], call.options[1])
    return [(part.info.shape, part, source) for part, source in places]


def _concat_gradient(b):
    (dim,) = b.attributes
    return b.run(SPLIT, *b.grads, [shape[dim] for shape in b.shapes], dim)


def _split_gradient(b):
    (sizes, dim), some = b.attributes, next(grad for grad in b.grads if grad is not None)
    grads = [
        some.new_zeros(_resized(some.shape, dim % some.dim(), size)) if grad is None else grad
        for grad, size in zip(b.grads, sizes, strict=True)
    ]
    return [b.run(CONCAT, grads, dim)]


def _concat_cases(samples):
    yield oa.Case("rows", ([samples.random(n, 33) for n in (5, 0, 70)], 0))
    for label, x in samples.layouts(4, 6, 8):
        yield oa.Case(label, ([x, samples.random(4, 6, 3)], -1))


def _split_cases(samples):
    for label, x in samples.layouts(4, 6, 8):
        yield oa.Case(label, (x, (1, 0, 5), 1))


CONCAT = oa.declare(
    oa.Operator(
        "concat",
        "(Tensor[] tensors, int dim) -> Tensor",
        _infer_concat,
        reference=torch.cat,
        gradient=oa.Gradient(_concat_gradient),
        cases=_concat_cases,
        workloads=tuple(
            oa.Workload(
                device, (2048, 1024), torch.float32, lambda s, shape: ([s.random(*shape)] * 3, -1)
            )
            for device in ("cuda", "cpu")
        ),
    ),
    **oa.copying(_concat_copies),
)
SPLIT = oa.declare(
    oa.Operator(
        "split",
        "(Tensor x, SymInt[] sizes, int dim) -> Tensor[]",
        _infer_split,
        reference=torch.split_with_sizes_copy,
        gradient=oa.Gradient(_split_gradient),
        cases=_split_cases,
    ),
    **oa.copying(_split_copies),
)
