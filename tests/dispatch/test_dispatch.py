"""The routes in, and what PyTorch expects of an operator."""

import io

import pytest
import torch
from helpers import BY_NAME, OPERATORS, as_leaf, random, torch_op, typical_case
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import opkiln as ok
from opkiln.core.samples import Samples
from opkiln.dispatch.routes import run
from opkiln.workbench.verify import oracle

FULL = pytest.mark.full
NO_OPERATORS = (
    "OpkilnError",
    "accelerate",
    "acceleration_report",
    "bench",
    "kernels",
    "load",
    "nn",
    "restore",
)


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_opcheck(device, op, pytestconfig):
    cases = list(op.cases(Samples.seeded(op.dtypes[0], device)))
    empty = next(c for c in cases if c.arguments[0].numel() == 0)
    strided = next(c for c in cases if not c.arguments[0].is_contiguous())
    every = (strided.arguments, typical_case(op, device), empty.arguments)
    for arguments in every if pytestconfig.getoption("--full") else every[:1]:
        if oracle.is_differentiable(op, arguments):
            arguments = oracle.map_tensors(op, arguments, as_leaf)
        torch.library.opcheck(torch_op(op), arguments)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def test_a_mode_sees_calls_that_have_a_cached_plan(device):
    x = random(4, 8, device=device)
    expected = ok.silu(x), ok.silu(x)
    with Recorder() as recorder:
        y = ok.silu(x)
        torch.autograd.grad(ok.silu(x.requires_grad_()), x, y)
    assert recorder.seen.count("opkiln.silu.default") == 2
    assert "opkiln.silu_grad.default" in recorder.seen
    assert torch.equal(y, expected[0])


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_a_gradient_uses_pytorch_for_views_only(op):
    arguments = typical_case(op)
    if not oracle.is_differentiable(op, arguments):
        assert op.gradient is None
        return
    grads = oracle.incoming_gradients(oracle.expected_outputs(op, arguments))
    backward = oracle.backward_of(op, torch_op(op), arguments, grads)
    with Recorder() as recorder:
        backward()
    views = {"view", "slice", "expand", "unsqueeze", "detach", "transpose", "permute", "alias", "t"}
    assert {name.split(".")[1] for name in recorder.seen if name.startswith("aten")} <= views


def test_a_subclass_comes_back_as_itself(device):
    class Tagged(torch.Tensor):
        pass

    x = random(8, device=device)
    y = ok.relu(x.as_subclass(Tagged))
    assert type(y) is Tagged and torch.equal(y, x.relu())


class Doubled(torch.Tensor):
    """Its memory holds half of what it means."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func in (torch.relu, torch.nn.functional.relu):
                args = (2 * args[0],)
            return func(*args, **(kwargs or {}))


def test_a_subclass_with_its_own_meaning_is_never_read_as_memory(device):
    x = random(8, device=device)
    assert torch.equal(ok.relu(x.as_subclass(Doubled)), 2 * ok.relu(x))
    for function in (torch.ops.opkiln.relu, lambda x: ok.relu(x, backend=device.type)):
        with pytest.raises(ok.OpkilnError, match="x is a Doubled, which redefines"):
            function(x.as_subclass(Doubled))


def test_fake_and_meta_tensors_get_shapes_and_errors():
    assert ok.swiglu(torch.empty(3, 8, device="meta")).shape == (3, 4)
    with FakeTensorMode():
        assert ok.transpose(torch.empty(3, 8)).stride() == (3, 1)
        with pytest.raises(ok.OpkilnError, match="must be even"):
            ok.swiglu(torch.empty(3, 7))


def block(x, bias):
    hidden = ok.swiglu(ok.add(ok.add(x, bias), 0.5))
    return ok.sum(ok.reshape(ok.softmax(ok.clip(hidden, -1.0), 0).T, (-1,)) ** 2)


def plain_block(x, bias):
    first, second = (x + bias + 0.5).chunk(2, -1)
    return ((torch.nn.functional.silu(first) * second).clamp(min=-1).softmax(0) ** 2).sum()


def assert_same_with_gradients(ours, theirs, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    got, expected = ours(*inputs), theirs(*inputs)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs) for y in (got, expected)))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)]
)
def test_torch_compile_with_dynamic_shapes(device, compiler):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (6, 9):
        x, bias = random(rows, 16, device=device), random(16, device=device, seed=1)
        assert_same_with_gradients(compiled, plain_block, x, bias)


def test_out_under_torch_compile(device):
    x = random(9, device=device)
    expected = x.flip(0)
    torch.compile(lambda x: ok.reverse(x, out=x), fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(x, expected)


def test_an_exported_program_saves_and_loads():
    class Block(torch.nn.Module):
        def forward(self, x, bias):
            return block(x, bias)

    inputs, saved = (random(6, 16), random(16)), io.BytesIO()
    torch.export.save(torch.export.export(Block(), inputs), saved)
    saved.seek(0)
    program = torch.export.load(saved)
    assert "opkiln.swiglu" in str(program.graph)
    torch.testing.assert_close(
        program.module()(2 * inputs[0], inputs[1]), plain_block(2 * inputs[0], inputs[1])
    )


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_records_the_call():
    x = random(8)
    ok.relu(x)
    assert torch.equal(torch.jit.trace(lambda x: ok.relu(x), x)(-x), (-x).relu())


def test_torch_func(device):
    x, bias = random(3, 6, 16, device=device), random(16, device=device, seed=1)
    for transform in (
        lambda f: torch.func.grad(f, (0, 1))(x[0], bias),
        lambda f: torch.func.vmap(torch.func.grad(f), (0, None))(x, bias),
        lambda f: torch.func.vjp(f, x[0], bias)[1](torch.ones((), device=device)),
        lambda f: torch.func.jacrev(f, 1)(x[0], bias),
    ):
        torch.testing.assert_close(transform(block), transform(plain_block))


@pytest.mark.parametrize("function", [ok.silu, torch.ops.opkiln.silu])
def test_forward_mode_raises(function):
    x = random(8)
    function(x)
    with forward_ad.dual_level():
        assert torch.equal(function(x), ok.silu(x))
        with pytest.raises(ok.OpkilnError, match="forward-mode"):
            function(forward_ad.make_dual(x, x))
    with pytest.raises(ok.OpkilnError, match="forward-mode"):
        torch.func.jvp(function, (x,), (x,))


def test_double_backward_is_right_or_raises(device):
    x = random(4, 6, device=device).requires_grad_()
    (grad,) = torch.autograd.grad(ok.sum(ok.transpose(ok.reverse(x)) ** 3), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(grad.sum(), x)[0], 6 * x)
    (grad,) = torch.autograd.grad(ok.amax(x), x, create_graph=True)
    with pytest.raises(ok.OpkilnError, match="double backward is not supported"):
        grad.sum().backward()


def test_out_bumps_the_version_counter(device):
    weight, x = random(8, device=device).requires_grad_(), random(8, device=device)
    product = weight * x
    ok.relu(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_grad_mode_decides_on_every_call(device):
    weight = torch.nn.Parameter(random(8, device=device))
    for _ in range(2):
        with torch.no_grad():
            assert not ok.relu(weight).requires_grad
        assert ok.relu(weight).grad_fn.name() == "OpkilnReluBackward"
        with torch.inference_mode():
            assert ok.relu(weight).is_inference()


# PyTorch's own operator for each of ours that it has.
ATEN = {
    **{name: name for name in ("relu", "leaky_relu", "sigmoid", "silu", "clip", "amax", "cumsum")},
    **{name: name for name in ("gelu", "layer_norm")},
    **{name: name for name in ("matmul", "linear", "max_pool2d", "rms_norm", "trace", "reshape")},
    **{"add": "add.Tensor", "sum": "sum.dim_IntList", "softmax": "softmax.int", "copy": "clone"},
    **{"attention": "scaled_dot_product_attention", "correlate": "conv1d", "reverse": "flip"},
    "linear_cross_entropy": "linear",
}


@pytest.mark.parametrize("key", ["AutocastCUDA", "AutocastCPU"])
def test_autocast_applies_where_pytorchs_tables_say(key):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for op in BY_NAME.values():
        expected = op.base in ATEN and has_kernel(f"aten::{ATEN[op.base]}", key)
        assert has_kernel(f"opkiln::{op.name}", key) == expected, op.name


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.autocast], ids=lambda op: op.name)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=FULL)])
def test_autocast_gives_pytorchs_dtype(device, op, dtype):
    arguments = typical_case(op, device, dtype)
    arguments = oracle.map_tensors(op, arguments, as_leaf)
    outside = op.reference(*arguments).dtype
    run(op, arguments, None, None)
    with torch.autocast(device.type, torch.bfloat16):
        # The reference of trace is a sum, but its rule is that of torch.trace.
        theirs = torch.eye(2, dtype=dtype, device=device).trace
        expected = (theirs() if op.name == "trace" else op.reference(*arguments)).dtype
        for _ in range(2):
            results = run(op, arguments, None, None), torch_op(op)(*arguments)
            assert [y.dtype for y in results] == [expected] * 2
        assert torch.is_autocast_enabled(device.type)
    assert torch.autograd.grad(results[0].sum(), arguments[0])[0].dtype == dtype
    assert run(op, arguments, None, None).dtype == outside


def test_the_registry_as_records():
    records = [k for k in ok.kernels("softmax") if k.backend == "cuda"]
    assert {"naive", "online", "block", "cluster"} <= {k.variant for k in records}
    assert records[-1] == type(records[-1])(
        "softmax", "cuda", "naive", "strided", BY_NAME["softmax"].dtypes
    )
    public = {name for name in ok.__all__ if name not in NO_OPERATORS}
    assert public == {k.op for k in ok.kernels() if not k.op.endswith("_grad")}
