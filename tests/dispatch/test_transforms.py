"""torch.func, batched gradients, and the tensors without memory that they make."""

import pytest
import torch
from helpers import OPERATORS, random, typical_case
from torch.utils._python_dispatch import TorchDispatchMode

import opkiln as ok
from opkiln.core.signature import as_tuple
from opkiln.dispatch.routes import run
from opkiln.workbench.verify import oracle

F = torch.nn.functional
FULL = pytest.mark.full


class Counter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += func.namespace == "opkiln"
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
@pytest.mark.parametrize("batched", ["first", pytest.param("last", marks=FULL)])
def test_vmap_is_a_loop_of_calls(device, op, batched):
    tensors, scalars, options = op.signature.split(typical_case(op, device))
    at = (
        0
        if batched == "first"
        else max(i for i, x in enumerate(tensors) if x is not None and x.dim())
    )

    def function(x):
        arguments = op.signature.join((*tensors[:at], x, *tensors[at + 1 :]), scalars, options)
        return as_tuple(run(op, arguments, None, None))

    items = [tensors[at], tensors[at].flip(0)]
    with Counter() as counter:
        got = torch.vmap(function, 1)(torch.stack(items, 1))
    expected = tuple(map(torch.stack, zip(*map(function, items), strict=True)))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    loops = op.base in ("reshape", "max_pool2d", "matmul") or op.name == "attention.extended"
    if at == 0 and not loops:
        assert counter.calls == 1


@pytest.mark.parametrize(
    "ours, theirs, shapes",
    [
        (ok.matmul, torch.matmul, [(3,), (3, 3)]),
        (ok.matmul, torch.matmul, [(3, 3, 3), (3, 3)]),
        (ok.add, torch.add, [(3, 3), (3, 3)]),
        (ok.add, torch.add, [(3,), (3, 3)]),
        (lambda a, b: ok.add(a, b.double()), lambda a, b: a + b.double(), [(3, 3), (3,)]),
        (
            lambda a, b: ok.sum(a) + ok.cumsum(b, 0),
            lambda a, b: a.sum() + b.cumsum(0),
            [(3, 3)] * 2,
        ),
    ],
)
@pytest.mark.parametrize("dims", [(0, 0), (None, 0), (0, None)])
def test_a_batch_is_not_mistaken_for_another_dimension(ours, theirs, shapes, dims):
    inputs = [random(*shape, seed=seed) for seed, shape in enumerate(shapes)]

    def loop(function):
        picks = [[x] * 3 if dim is None else x for x, dim in zip(inputs, dims, strict=True)]
        return torch.stack(list(map(function, *picks)))

    try:
        expected = loop(theirs)
    except RuntimeError:  # A 0-d tensor is no operand of a product.
        with pytest.raises(ok.OpkilnError):
            torch.vmap(ours, dims)(*inputs)
    else:
        torch.testing.assert_close(torch.vmap(ours, dims)(*inputs), expected)


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_batched_gradients(device, op):
    arguments = typical_case(op, device)
    if not oracle.is_differentiable(op, arguments):
        assert op.gradient is None
        return
    x = arguments[0].detach().requires_grad_()
    y = as_tuple(run(op, (x, *arguments[1:]), None, None))[0]
    grads = random(2, *y.shape, device=device, dtype=y.dtype)
    expected = torch.stack([torch.autograd.grad(y, x, g, retain_graph=True)[0] for g in grads])
    for got in (
        torch.autograd.grad(y, x, grads, is_grads_batched=True, retain_graph=True)[0],
        torch.vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True)[0])(grads),
    ):
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_a_batch_of_matrices_is_one_product():
    a, b = random(3, 4, 5), random(2, 5, 6)
    with Counter() as counter:
        got = torch.vmap(ok.matmul, (0, None))(a, b)
    torch.testing.assert_close(got, a[:, None] @ b)
    assert counter.calls == 1


def network(silu, linear, softmax):
    weight = random(5, 4, seed=1)
    return lambda x: (softmax(linear(silu(x), weight), -1) ** 2).sum()


def exported(function):
    module = type("Network", (torch.nn.Module,), {"forward": lambda self, x: function(x)})
    return torch.export.export(module(), (random(3, 4),)).module()


def through_sgn(function):
    """The gradient of sgn is a ZeroTensor."""
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).sgn(), x)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.functionalize,
        through_sgn,
        lambda f: lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f: torch.func.grad(exported(f)),
        lambda f: compiled(torch.func.grad(f)),
        pytest.param(lambda f: compiled(torch.vmap(torch.func.grad(f))), marks=FULL),
    ],
)
def test_transforms_agree_with_pytorch(transform):
    ours, theirs = network(ok.silu, ok.linear, ok.softmax), network(F.silu, F.linear, F.softmax)
    torch.testing.assert_close(transform(ours)(random(3, 4)), transform(theirs)(random(3, 4)))


def test_nested_gradients():
    a, x = random(4, 4), random(4, seed=1)

    def hessian(matmul):
        return torch.func.jacrev(torch.func.grad(lambda x: (matmul(a, x) ** 3).sum()))(x)

    torch.testing.assert_close(hessian(ok.matmul), hessian(torch.matmul))
