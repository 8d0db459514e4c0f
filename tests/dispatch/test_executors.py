"""The native executor: it does what the Python one does, and checks all that Python checks."""

import ctypes

import pytest
import torch
from helpers import BY_NAME, OPERATORS, ROOT, qkv, random, script, unregister
from plans import RecordingGpu
from torch.autograd import forward_ad

import opkiln as ok
from opkiln.backends.cuda.records import Entries
from opkiln.core import registry
from opkiln.core.contract import Operator
from opkiln.core.plan import Buffer, Launch, Source, Work, constant
from opkiln.core.samples import Samples
from opkiln.core.signature import as_tuple
from opkiln.dispatch import declare, direct, executor, native
from opkiln.dispatch.routes import run
from opkiln.ops.common.pointwise import like_input
from opkiln.workbench.verify import oracle


@pytest.fixture
def in_python(monkeypatch):
    """The plans that the Python executor runs from now on."""
    plans, original = [], executor.run

    def counted(plan, *rest):
        plans.append(plan)
        return original(plan, *rest)

    assert native.why_unavailable() is None
    direct.forget_plans()
    monkeypatch.setattr(executor, "run", counted)
    yield plans
    direct.forget_plans()


def with_gradients(op, arguments, backend):
    results = as_tuple(run(op, arguments, backend, None))
    if not oracle.is_differentiable(op, arguments):
        return results
    grads = [y.detach() for y in results if y.is_floating_point() or y.is_complex()]
    backward = oracle.backward_of(op, lambda *a: run(op, a, backend, None), arguments, grads)
    return (*results, *backward())


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
@pytest.mark.parametrize("backend", [None, pytest.param("triton", marks=pytest.mark.gpu)])
def test_both_executors_give_the_same_bits(device, backend, op, in_python, fewer_cases):
    if backend and device.type == "cpu":
        pytest.skip("Triton's interpreter has only the Python executor")
    fewer_cases(op)
    for case in op.cases(Samples.seeded(op.dtypes[0], device)):
        with native.switched_off():
            expected = with_gradients(op, case.arguments, backend)
        with_gradients(op, case.arguments, backend)
        in_python.clear()
        got = with_gradients(op, case.arguments, backend)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        tensors = (*oracle.tensors_of(op, case.arguments), *got)
        if all(x.numel() and not (x.is_conj() or x.is_neg()) for x in tensors):
            assert not in_python, case.label


@pytest.mark.parametrize("number", [3, True, 0.1, 1e300, -(2**63), 2**64 - 1, 2 - 1j])
def test_scalars_are_converted_alike(in_python, number):
    for dtype in (torch.float32, torch.int64, torch.complex128):
        x = torch.ones(5, dtype=dtype)
        first, second = ok.add(x, number), ok.add(x, number)
        assert torch.equal(first, second)


def test_every_route_is_native_from_its_second_call(device, in_python):
    x, y, w = (random(8, 8, device=device, seed=seed) for seed in range(3))
    parameter = torch.nn.Parameter(w)

    def calls():
        ok.add(x, y), ok.add(x, x), ok.add(x, y, out=x), ok.add(x, y, out=torch.empty_like(x))
        ok.linear(x, parameter).backward(y)
        torch.ops.opkiln.relu(x)
        with torch.autocast(device.type), torch.no_grad():
            ok.linear(x, parameter)
        with torch.inference_mode():
            ok.relu(x)

    calls()
    in_python.clear()
    calls()
    assert not in_python


def test_what_was_learned_from_plain_calls_does_not_serve_others(device, in_python):
    whole = random(65, device=device)
    x, y, out = whole[:32], whole[32:64], torch.empty(32, device=device)
    z = torch.complex(x, y)
    with torch.inference_mode():
        inferred = out.clone()
    for _ in range(2):
        ok.add(x, y), ok.add(z, z), ok.add(x, y, out=out), ok.add(out, y, out=out)
        ok.copy(z.imag), ok.copy(x, out=out), ok.copy(x[:16], out=out[:16])
    assert torch.equal(ok.add(whole[1:33], y), whole[1:33] + y)
    assert torch.equal(ok.add(z.conj(), z), z.conj() + z)
    assert torch.equal(ok.copy(z.conj().imag), -y)
    assert torch.equal(ok.add(x, torch._efficientzerotensor(32, device=device)), x)
    assert ok.add(x, y.clone().requires_grad_()).requires_grad
    for wrong, message in [
        (whole[4:36], "overlaps a"),
        (out[:1].expand(32), "overlap each other"),
        (out[:16], "never resized"),
        (inferred, "inference mode"),
        (z.conj().imag, "negated view"),
    ]:
        with pytest.raises(ok.OpkilnError, match=message):
            ok.add(x, y, out=wrong)
    version = out._version
    assert ok.add(x, y, out=out) is out and out._version == version + 1
    with forward_ad.dual_level(), pytest.raises(ok.OpkilnError, match="forward-mode"):
        ok.add(forward_ad.make_dual(x.clone(), y), y)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ok.add(x, y)
    assert "opkiln::add" in {event.name for event in profile.events()}
    for freed in whole[:64].clone().view(2, 32).unbind():
        freed.untyped_storage().resize_(0)
        with pytest.raises(ok.OpkilnError, match="has no memory"):
            ok.add(freed, y)


def test_both_executors_raise_what_a_cpu_kernel_refuses(in_python):
    def plan(call):
        source = Source((ROOT / "tests" / "kernels" / "fussy.cpp",), "fussy")
        arguments = (call.output(), Buffer(0), constant("q", call.inputs[0].numel))
        return Work((Launch(source, arguments),))

    op = Operator("fussy", "(Tensor x) -> Tensor", like_input)
    declare(op, cpu=[registry.Variant("naive", plan)])
    try:
        for size in (8, 5000):  # A small call keeps the interpreter's lock.
            good, bad = torch.ones(size), torch.ones(size).index_fill(0, torch.tensor(6), -1)
            for _ in range(2):
                in_python.clear()
                with pytest.raises(ok.OpkilnError, match="element 6 is negative"):
                    run(op, (bad,), None, None)
                assert torch.equal(run(op, (good,), None, None), good)
            assert not in_python
    finally:
        unregister(op)


def test_without_python_h_the_python_executor_serves():
    code = """
        import sysconfig
        sysconfig.get_path = lambda name: "/nowhere"
        from opkiln.workbench.doctor import _load_the_executor
        x = torch.ones(8, requires_grad=True)
        assert all(ok.add(x[:n], x[:n]).sum() == 2 * n for n in (8, 8, 5, 6, 7))
        try:
            _load_the_executor()
        except ok.OpkilnError as error:
            print(error)
    """
    assert "the Python executor serves" in script(code).stdout


class FakeDriver:
    """Stands in for libcuda, and notes what it is asked to do."""

    def __init__(self):
        self.seen, self.status = [], 0
        pointer, number = ctypes.c_void_p, ctypes.c_int
        self._kept = (
            ctypes.CFUNCTYPE(number, *[pointer] * 4)(self.launch),
            ctypes.CFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)(
                self.encode
            ),
            ctypes.CFUNCTYPE(number, pointer, ctypes.c_ubyte, ctypes.c_size_t, pointer)(self.fill),
        )
        self.entries = Entries(*(ctypes.cast(each, pointer).value for each in self._kept))

    def launch(self, config, kernel, parameters, extra):
        _, arguments, _, size, end = (ctypes.c_uint64 * 5).from_address(extra)
        data = ctypes.string_at(arguments, ctypes.c_size_t.from_address(size).value)
        self.seen.append(("launch", ctypes.string_at(config, 56), kernel, parameters, data, end))
        return self.status

    def encode(self, to, data_type, rank, address, sizes, strides, box, steps, *settings):
        arrays = zip((sizes, strides, box, steps), (8, 8, 4, 4), strict=True)
        data = b"".join(ctypes.string_at(at, rank * nbytes) for at, nbytes in arrays)
        self.seen.append(("encode", to % 64, data_type, address, data, settings))
        ctypes.memmove(to, data.ljust(128, b"\1"), 128)
        return 0

    def fill(self, *arguments):
        self.seen.append(("fill", *arguments))
        return 0


def test_both_executors_ask_the_same_of_the_driver(in_python, monkeypatch):
    driver, memory = FakeDriver(), torch.empty(1 << 20, dtype=torch.uint8)
    gpu = RecordingGpu(entries=driver.entries)
    gpu.allocator = lambda _: (
        lambda shape, strides, dtype: memory.view(dtype).as_strided(shape, strides)
    )
    monkeypatch.setattr(direct, "runtime_for", lambda backend, device: gpu)
    q, k, v = qkv((2,), 200, 300, 64, torch.bfloat16)
    stats, grad = torch.empty(2, 200, 2), torch.ones(3)

    def calls(keys):
        driver.seen = []
        tensors = (q, k[:, :keys], v[:, :keys], None, q, stats, q)
        run(BY_NAME["attention_grad"], (*tensors, True, None, False, False), None, None)
        run(BY_NAME["trace_grad"], (grad, (3, 4, 5), 0, 1, 2), None, None)
        return driver.seen

    with native.switched_off():
        expected = calls(290)
    calls(260), calls(270)
    in_python.clear()
    assert calls(290) == expected and not in_python
    assert {request for request, *_ in expected} == {"launch", "encode", "fill"}
    driver.status = 719
    with pytest.raises(ok.OpkilnError, match="status 719"):
        calls(290)
