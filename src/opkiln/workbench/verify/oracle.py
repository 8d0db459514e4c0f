"""Compute what an operator should give, forward and backward, from its float64 reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkiln.core.contract import Operator, Terms
from opkiln.core.dtypes import COMPLEX, FLOATS
from opkiln.core.samples import Samples
from opkiln.core.signature import Arguments, as_tuple
from opkiln.dispatch.direct import infos
from opkiln.dispatch.planning import describe
from opkiln.workbench.verify.accuracy import Expected, as_bits, in_float64, is_inexact


def map_tensors(op: Operator, arguments: Arguments, f: Callable[[Tensor], Tensor]) -> Arguments:
    tensors, scalars, options = op.signature.split(arguments)
    return op.signature.join(tuple(t if t is None else f(t) for t in tensors), scalars, options)


def tensors_of(op: Operator, arguments: Arguments) -> list[Tensor]:
    return [tensor for tensor in op.signature.split(arguments)[0] if tensor is not None]


def expected_outputs(op: Operator, arguments: Arguments, exact: bool = False) -> list[Expected]:
    assert op.reference is not None
    tensors, scalars, options = op.signature.split(arguments)
    dtypes = [info.dtype for info in describe(op, infos(tensors), scalars, options)]
    wide = map_tensors(op, arguments, _for_exact_reference if op.terms is None else in_float64)
    expected, values = [], as_tuple(op.reference(*wide))
    # Integers and booleans are exact, so they need no terms. A boolean has no magnitude either.
    is_bounded = any(map(is_inexact, dtypes))
    all_terms = op.terms_of(wide, len(dtypes)) if is_bounded else [None] * len(dtypes)
    for value, dtype, terms in zip(values, dtypes, all_terms, strict=True):
        if op.terms is None or not is_inexact(dtype):
            expected.append(Expected(value, dtype, None))
        elif exact or terms is None:
            expected.append(Expected(value.to(dtype), dtype, None))
        else:
            expected.append(Expected(in_float64(value), dtype, terms.in_dtype(tensors[0].dtype)))
    return expected


def _for_exact_reference(x: Tensor) -> Tensor:
    """Keep floats, which the reference may compute on. PyTorch cannot even move some others."""
    return x if x.dtype in FLOATS else as_bits(x)


def is_differentiable(op: Operator, arguments: Arguments) -> bool:
    """Tell whether this call has a gradient. The dtype of a mask does not matter."""
    tensors = enumerate(op.signature.split(arguments)[0])
    named = ((op.signature.tensor_name(at), x) for at, x in tensors if x is not None)
    dtypes = {x.dtype for name, x in named if name not in op.own_dtypes}
    return op.gradient is not None and dtypes <= {*FLOATS, *COMPLEX}


def with_gradients(op: Operator, arguments: Arguments) -> list[Tensor]:
    """Return the input tensors that have a gradient."""
    return [x for x in tensors_of(op, arguments) if is_inexact(x.dtype)]


def incoming_gradients(expected: Sequence[Expected]) -> list[Tensor]:
    """Return a seeded random gradient for each output that has one."""
    return [
        Samples.seeded(each.dtype, each.value.device, seed).random(*each.value.shape)
        for seed, each in enumerate(expected, start=1)
        if is_inexact(each.dtype)
    ]


def backward_of(
    op: Operator,
    function: Callable[..., Any],
    arguments: Arguments,
    grads: Sequence[Tensor],
    retain_graph: bool = True,
) -> Callable[[], Sequence[Tensor]]:
    """Run `function` forward once, and return a function that runs its backward pass each time."""
    leaves = map_tensors(op, arguments, lambda x: x.detach().requires_grad_(is_inexact(x.dtype)))
    with torch.enable_grad():
        outputs = [y for y in as_tuple(function(*leaves)) if is_inexact(y.dtype)]
    inputs = with_gradients(op, leaves)
    return lambda: torch.autograd.grad(outputs, inputs, grads, retain_graph=retain_graph)


def timed_backward_of(
    op: Operator, function: Callable[..., Any], arguments: Arguments, grads: Sequence[Tensor]
) -> Callable[[], Sequence[Tensor]]:
    """Do as `backward_of`, but run the forward pass each time too if the contract says so."""
    if op.gradient and op.gradient.is_timed_with_forward:
        return lambda: backward_of(op, function, arguments, grads, retain_graph=False)()
    return backward_of(op, function, arguments, grads)


def expected_gradients(op: Operator, arguments: Arguments, grads: list[Tensor]) -> list[Expected]:
    assert op.reference is not None and op.gradient is not None
    wide, wide_grads = map_tensors(op, arguments, in_float64), list(map(in_float64, grads))
    values = backward_of(op, op.reference, wide, wide_grads)()
    rule = op.gradient.terms
    terms = rule(*wide_grads, *wide) if rule else [Terms()] * len(values)
    inputs = with_gradients(op, arguments)
    found = zip(values, inputs, terms, strict=True)
    return [Expected(v, x.dtype, t and _for_gradient(t, x, inputs[0], op)) for v, x, t in found]


def _for_gradient(terms: Terms, x: Tensor, first: Tensor, op: Operator) -> Terms:
    """A float32 mask's gradient is still made from what a 16-bit call has stored."""
    terms = terms.in_dtype(x.dtype)
    if not op.own_dtypes or x.dtype.itemsize <= first.dtype.itemsize:
        return terms
    coarseness = torch.finfo(first.dtype).eps / torch.finfo(x.dtype).eps
    return terms._replace(stored=terms.stored * coarseness)
