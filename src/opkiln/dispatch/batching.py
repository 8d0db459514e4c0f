"""`torch.vmap`: make the batch one more leading dimension, or else call once for each item."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Batching, Operator
from opkiln.core.errors import OpkilnError
from opkiln.core.signature import Arguments, as_tuple
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch.planning import describe

Call = Callable[[Arguments, Arguments, Arguments], Any]  # of tensors, scalars and options


def run_batched(op: Operator, call: Call, size: int, dims: Arguments, arguments: Arguments) -> Any:
    """Return the results with the batch in front. `dims` says where each argument has it."""
    tensors, scalars, options = op.signature.split(arguments)
    tensor_dims = op.signature.split(dims)[0]
    batched = [dim is not None for dim in tensor_dims]
    pairs = zip(tensors, tensor_dims, strict=True)
    tensors = tuple(x if dim is None else x.movedim(dim, 0) for x, dim in pairs)
    items = tuple(_info(x, is_batched) for x, is_batched in zip(tensors, batched, strict=True))
    of_an_item = describe(op, items, scalars, options)

    if op.batching and (whole := _as_one_call(op, op.batching, size, tensors, items, options)):
        # A batch dimension can change the meaning of a call, as it does type promotion from 0-d.
        try:
            outputs = describe(op, tuple(map(_info, whole[0])), scalars, whole[1])
        except OpkilnError:
            outputs = ()
        wanted = [((size, *info.shape), info.dtype) for info in of_an_item]
        if [(info.shape, info.dtype) for info in outputs] == wanted:
            return call(whole[0], scalars, whole[1])

    if size == 0:
        raise OpkilnError(f"{op.base}: vmap needs a batch of at least one item")
    picks = [x.unbind() if b else [x] * size for x, b in zip(tensors, batched, strict=True)]
    results = [as_tuple(call(picked, scalars, options)) for picked in zip(*picks, strict=True)]
    return op.signature.result([torch.stack(each) for each in zip(*results, strict=True)])


def _info(x: Tensor | None, without_batch: bool = False) -> TensorInfo | None:
    if x is None:
        return None
    return TensorInfo(tuple(x.shape[without_batch:]), x.stride()[without_batch:], x.dtype)


def _as_one_call(
    op: Operator,
    rule: Batching,
    size: int,
    tensors: Arguments,
    items: Arguments,
    options: Arguments,
) -> tuple[Arguments, Arguments] | None:
    """Return the tensors and options of a call on the whole batch, or None if there is none."""
    is_shared = [op.signature.tensor_name(at) in rule.shared for at in range(len(tensors))]
    ranks = [i.rank for i, shared in zip(items, is_shared, strict=True) if i and not shared]
    if min(ranks) < rule.least_rank:
        return None
    whole = []
    for x, item, shared in zip(tensors, items, is_shared, strict=True):
        is_batched = x is not None and x.dim() > item.rank
        if shared and is_batched:
            return None
        if is_batched and rule.broadcasts:
            x = x[(slice(None), *[None] * (max(ranks) - item.rank))]
        elif x is not None and not (is_batched or shared or rule.broadcasts):
            x = x.expand(size, *x.shape)
        whole.append(x)

    def moved(dim: Any) -> Any:
        if isinstance(dim, tuple):  # No dimension at all stands for every one.
            return tuple(map(moved, dim or range(max(ranks))))
        return dim + 1 if dim >= 0 else dim

    named = zip(op.signature.option_names, options, strict=True)
    return tuple(whole), tuple(moved(v) if name in rule.dims else v for name, v in named)
