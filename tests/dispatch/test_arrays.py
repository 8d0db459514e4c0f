"""NumPy, CuPy, JAX and Paddle."""

import importlib.util

import numpy
import pytest
import torch
from helpers import OPERATORS, as_leaf, script, typical_case

import opkiln as ok
from opkiln.core.signature import as_tuple
from opkiln.workbench.verify import oracle

each_operator = pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)


def public(op, module, arguments):
    """The operator's public call, through `module`'s function of that name."""
    function = getattr(module, op.base)
    if op.name == "attention.extended":
        torch.manual_seed(0)
        return function(*arguments[:4], key_lengths=arguments[4], dropout_p=arguments[9])
    if op.base == "attention":
        return function(*arguments[:4], is_causal=arguments[4], scale=arguments[5])
    if op.base.endswith("cross_entropy"):
        tensors, _, options = op.signature.split(arguments)
        return function(*tensors, **dict(zip(op.signature.option_names, options, strict=True)))
    if op.name == "gelu.tanh":
        return function(*arguments, "tanh")
    if op.name == "add.number":
        return function(*arguments[:2])
    return function(*arguments, *[True] * (op.base == "max_pool2d" and op.overload != "default"))


@each_operator
def test_arrays_come_back_as_their_own_kind(device, op):
    library = numpy if device.type == "cpu" else pytest.importorskip("cupy")
    arguments = typical_case(op, device)
    got = as_tuple(public(op, ok, oracle.map_tensors(op, arguments, library.from_dlpack)))
    assert all(type(each) is library.ndarray for each in got)
    expected = as_tuple(public(op, ok, arguments))
    # NumPy 1 takes tensors as read-only arrays, and cannot hand a view of one back.
    copies = tuple(torch.from_dlpack(each.copy()) for each in got)
    torch.testing.assert_close(copies, expected, rtol=0, atol=0)


def test_read_only_arrays_are_read_in_place_and_stay_read_only():
    x = numpy.frombuffer(numpy.arange(-4.0, 4.0).tobytes())
    assert ok.relu(x).tolist() == x.clip(0).tolist() and ok.relu(x).flags.writeable
    assert ok.sum(numpy.broadcast_to(x, (3, 8))) == -12
    view = ok.reshape(x, (2, 4))
    assert numpy.shares_memory(view, x) and not view.flags.writeable


def test_a_field_of_a_record():
    records = numpy.zeros(4, [("a", "c8"), ("b", "f4")])
    records["a"] = [1j, 2, 3, 4]
    assert ok.add(records["a"], records["a"]).tolist() == [2j, 4, 6, 8]


def test_jax():
    code = """
        import jax.numpy as jnp, pytest
        x = jnp.arange(-4.0, 4.0).reshape(2, 4)
        assert type(ok.relu(x.T)) is type(x) and (ok.relu(x.T) == x.T.clip(0)).all()
        with pytest.raises(ok.OpkilnError, match="never change"):
            ok.relu(x, out=x)
        with pytest.raises(ok.OpkilnError, match="would cut to int32"):
            ok.sum(jnp.full(4, 2**30))
    """
    if not importlib.util.find_spec("jax"):
        pytest.skip("needs JAX, which `make test-all` installs")
    script(code, JAX_PLATFORMS="cpu")


@pytest.mark.gpu
def test_a_cupy_stream_waits_for_what_is_written_to_out():
    cupy = pytest.importorskip("cupy")
    a, c = (cupy.from_dlpack(torch.full((4096, 4096), n, device="cuda")) for n in (1.0, 0.0))
    seen = cupy.empty_like(c)
    ok.matmul(a, a)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        for _ in range(3):
            c.data.memset_async(0, c.nbytes, stream)
            ok.matmul(a, a, out=c)
            seen.data.copy_from_device_async(c.data, c.nbytes, stream)
            cupy.cuda.Device().synchronize()
            assert (seen.get() == 4096).all()


def test_numpy_is_read_and_written_where_it_lies():
    x = numpy.arange(24.0).reshape(4, 6)
    assert numpy.shares_memory(ok.reshape(x, (2, 12)), x)
    view = x[:, ::2]
    assert ok.reverse(view, out=view) is view and x[0].tolist() == [4, 1, 2, 3, 0, 5]
    assert ok.relu(x).flags.writeable


def test_odd_numpy_arrays():
    x = numpy.arange(-3.0, 9.0).reshape(3, 4)
    unaligned = numpy.frombuffer(b"\0" + x.tobytes(), offset=1)
    for odd in (x[::-1], x.astype(">f8"), unaligned, numpy.broadcast_to(x[0], (3, 4))):
        assert numpy.array_equal(ok.relu(odd), odd.clip(min=0))
        with pytest.raises(ok.OpkilnError, match="out= must be writable"):
            ok.relu(odd.astype(float), out=odd)
    for plain in (x[:0], x[1, 1, ...], x.T):
        assert numpy.array_equal(ok.add(plain, 1), plain + 1)


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda x: ok.add(x, torch.ones(3)), "one library, got numpy and torch"),
        (lambda x: ok.add(torch.ones(3), x), "must be a torch.Tensor"),
        (lambda x: ok.matmul(x, [1.0, 2.0, 3.0]), "one library, got list and numpy"),
        (lambda x: ok.relu(x.astype(object)), "dtype object"),
        (lambda x: ok.sum(numpy.ma.masked_less(x, 0)), "mask would be ignored"),
    ],
)
def test_bad_arrays(call, words):
    with pytest.raises(ok.OpkilnError, match=words):
        call(numpy.ones(3))


@pytest.fixture(scope="module")
def paddle():
    return pytest.importorskip("paddle")


@each_operator
def test_paddle_gets_every_operator_and_its_gradient(paddle, op):
    arguments = typical_case(op)
    trains = oracle.is_differentiable(op, arguments)
    theirs = oracle.map_tensors(op, arguments, lambda x: as_leaf(x.clone()) if trains else x)
    own = oracle.map_tensors(
        op,
        theirs,
        lambda x: paddle.to_tensor(x.detach().numpy(), stop_gradient=not x.requires_grad),
    )
    got, expected = as_tuple(public(op, ok.paddle, own)), as_tuple(public(op, ok, theirs))
    for a, b in zip(got, expected, strict=True):
        assert isinstance(a, paddle.Tensor) and numpy.array_equal(a.numpy(), b.detach().numpy())
    if trains:
        (got[0] * got[0]).sum().backward()
        (expected[0] * expected[0]).sum().backward()
        for a, b in zip(own, theirs, strict=True):
            if isinstance(b, torch.Tensor) and b.requires_grad:
                numpy.testing.assert_allclose(a.grad.numpy(), b.grad.numpy(), 1e-5, 1e-5)


@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int32", "int64", "complex64", "complex128"]
)
@pytest.mark.parametrize("options", [(0, 0, 1), (1, 1, 2), (-2, -1, 0), (9, 0, 2)])
def test_trace_agrees_with_paddles_own(paddle, dtype, options):
    real, imaginary = numpy.random.default_rng(0).integers(-9, 9, (2, 4, 5, 6))
    values = (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)
    results = []
    for trace in (ok.paddle.trace, paddle.trace):
        x = paddle.to_tensor(values, stop_gradient="int" in dtype)
        y = trace(x, *options)
        weights = paddle.to_tensor(values.flatten()[: y.size].reshape(y.shape))
        grads = [] if x.stop_gradient else paddle.grad(y, x, weights)
        results.append([each.numpy() for each in (y, *grads)])
    numpy.testing.assert_equal(*results)


def test_paddles_gradients_add_up_and_see_changes(paddle):
    a, b = (paddle.to_tensor([1.0, 2.0], stop_gradient=False) for _ in range(2))
    for _ in range(2):
        (ok.paddle.sum(ok.paddle.add(a, b)) + ok.paddle.add(a, a).sum()).backward()
    assert a.grad.tolist() == [6, 6] and b.grad.tolist() == [2, 2]
    for changed in (0, 1):
        x = a * 1
        y = (ok.paddle.silu, ok.paddle.softmax)[changed](x)
        with paddle.no_grad():
            (x, y)[changed].scale_(2)
        with pytest.raises(Exception, match=r"changed in place|inplace"):
            y.sum().backward()
    with pytest.raises(Exception, match="double backward"):
        paddle.grad(ok.paddle.silu(a), a, create_graph=True)


def test_paddle_may_change_what_the_gradient_does_not_need(paddle):
    a = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    ok.paddle.add(a, a).scale_(2).sum().backward()
    assert a.grad.tolist() == [4, 4]
    with paddle.autograd.saved_tensors_hooks(lambda x: x.numpy(), paddle.to_tensor):
        y = ok.paddle.clip((a * 1).scale_(2), 0, 3)
    assert paddle.grad(y.sum(), a)[0].tolist() == [2, 0]


def test_paddles_reversed_views_and_recompute(paddle):
    from paddle.distributed.fleet.utils import recompute

    x = paddle.to_tensor([-1.0, 2.0, 3.0], stop_gradient=False)
    assert ok.paddle.relu(x[::-1]).tolist() == [3, 2, 0]
    recompute(ok.paddle.relu, x, preserve_rng_state=False).sum().backward()
    assert x.grad.tolist() == [0, 1, 1]


def test_paddle_out_empty_and_misuse(paddle):
    x = paddle.arange(4)
    assert ok.paddle.reverse(x, out=x) is x and x.tolist() == [3, 2, 1, 0]
    assert ok.paddle.relu(paddle.zeros([0, 3])).shape == [0, 3]
    assert ok.paddle.relu(paddle.ones([3], "bfloat16")).dtype == paddle.bfloat16
    with pytest.raises(ok.OpkilnError, match=r"call opkiln\.paddle\.reverse"):
        ok.reverse(x)
    with pytest.raises(ok.OpkilnError, match=r"takes paddle\.Tensor, got torch\.Tensor"):
        ok.paddle.add(x, torch.arange(4))
