"""Threads, forks, streams, graphs, contexts, and tensors past 2^31 elements."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import BY_NAME, random, script
from plans import launches, plans_of

import opkiln as ok
from opkiln.backends import runtime_for
from opkiln.backends.indexing import Index
from opkiln.core.bound import BoundPlan
from opkiln.core.packing import pack
from opkiln.core.plan import Buffer, Fill, Scalar, constant, struct
from opkiln.core.tensors import TensorInfo
from opkiln.dispatch import executor


def test_import_compiles_nothing_and_touches_no_device(tmp_path):
    code = """
        import sys, threading
        assert not torch.cuda.is_initialized() and threading.active_count() == 1
        assert not {"triton", "typer", "opkiln.backends.cuda.runtime"} & set(sys.modules)
    """
    script(code, OPKILN_CACHE_DIR=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.full
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    script("""
        import os, signal
        torch.set_num_threads(2)
        x = torch.full((1_000_000,), 2.0)
        ok.relu(x)
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(int(ok.add(x, x)[-1].item()))
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 4
    """)


def test_the_thread_count_does_not_change_a_result():
    x, before, results = random(3, 200_001), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append([ok.sum(x), ok.softmax(x), ok.silu(x), ok.cumsum(x, 1)])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))


def test_many_threads_call_at_once(device):
    x = random(40_000, device=device)

    def work(number):
        return all(torch.equal(ok.add(x, number + step), x + (number + step)) for step in range(30))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(0, 800, 100)))


def test_arguments_are_laid_out_as_in_c():
    inner = struct(Scalar(0, "f"), Buffer(1), constant("i", 7))
    arguments = [struct(), inner, constant("i", 8, 9), Scalar(1, "q")]
    words = memoryview(pack(arguments, [0, 5], (1e300, 2**64 - 1))).cast("I").tolist()
    assert words == [0, 0, 0x7F800000, 0, 5, 0, 7, 0, 8, 9, 2**32 - 1, 2**32 - 1]


def test_fill(device):
    x = torch.zeros(6, dtype=torch.uint8, device=device)
    step = runtime_for(device.type, device).bind(Fill(0, 4, 9))
    executor.run(BoundPlan(b"", b"", (), (step,), 0, None), (), [x.data_ptr()], (), 0)
    assert x.tolist() == [9, 9, 9, 9, 0, 0]


def test_offsets_decide_the_index_width_not_the_count():
    assert Index.covering([TensorInfo((3, 8), (2**29, 1), torch.uint8)]).bits == 32
    assert Index.covering([TensorInfo((3, 8), (2**30, 1), torch.uint8)]).bits == 64
    assert Index.covering([TensorInfo((2**31, 2), (0, 0), torch.uint8)]).bits == 64


def test_few_elements_with_offsets_past_2_to_the_31(device):
    x = torch.empty(2**31 + 64, dtype=torch.float16, device=device).as_strided((3, 64), (2**30, 1))
    x.copy_(random(3, 64))
    torch.testing.assert_close(ok.softmax(x), x.softmax(-1))
    torch.testing.assert_close(ok.add(x, x), x + x)
    assert torch.equal(ok.transpose(x), x.T)


@pytest.mark.full
def test_more_than_2_to_the_31_elements_on_the_cpu():
    x = torch.zeros(2**31 + 5, dtype=torch.uint8)
    x[-1] = 7
    assert ok.sum(ok.add(x, 1, out=x)) == 2**31 + 12
    assert ok.reverse(x, out=x)[0] == 8


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_on_the_gpu():
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free GPU memory")
    x = torch.randn(2**19 + 8, 4096, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(ok.relu(x), x.relu())
    assert torch.equal(ok.add(x, x[0]), x + x[0])
    assert torch.equal(ok.transpose(x)[:, -64:], x[-64:].T)
    assert torch.equal(ok.reverse(x.view(-1))[:4096], x[-1].flip(0))
    torch.testing.assert_close(ok.softmax(x)[-64:], x[-64:].softmax(-1))
    torch.testing.assert_close(ok.swiglu(x)[-64:], ok.swiglu(x[-64:].clone()))
    torch.testing.assert_close(ok.sum(x, 1)[-64:], x[-64:].sum(1))
    images = x.view(-1, 8, 64, 64)
    assert torch.equal(ok.max_pool2d(images, 2)[-2:], torch.max_pool2d(images[-2:], 2))
    assert torch.equal(ok.correlate(x, x[0, :5])[-8:], ok.correlate(x[-8:].clone(), x[0, :5]))
    x.zero_()[-1, -1] = 100
    assert ok.amax(x) == ok.cumsum(x.view(-1), 0)[-1] == ok.trace(x, 4096 - len(x)) == 100
    assert ok.sum(x) == 100 and ok.sum(x, 0)[-1] == 100
    assert ok.softmax(x.view(-1))[-1] == 1 and ok.softmax(x, 0)[-1, -1] == 1


@pytest.mark.gpu
def test_a_launch_follows_the_current_stream():
    x, side = torch.zeros(1000, device="cuda"), torch.cuda.Stream()
    ok.add(x, 1.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        x.fill_(1)
        y = ok.add(x, 1.0)
    side.synchronize()
    assert y.eq(2).all()


@pytest.mark.gpu
@pytest.mark.caching
def test_a_graph_captures_even_a_first_call(tmp_path):
    code = """
        x, graph = torch.randn(4, 70000, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = ok.sum(ok.softmax(ok.silu(x)), 0), ok.softmax(x, variant="split")
        x.normal_()
        graph.replay()
        expected = torch.nn.functional.silu(x).softmax(-1).sum(0), x.softmax(-1)
        torch.testing.assert_close(y, expected)
    """
    script(code, OPKILN_CACHE_DIR=tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("in_a_graph", [False, pytest.param(True, marks=pytest.mark.caching)])
def test_early_launches_see_what_the_kernel_before_wrote(in_a_graph):
    """Each step reads the last one's result, and is given the memory that the last one read."""
    start = torch.randn(40, 2047, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(2047, 2047, device="cuda", dtype=torch.bfloat16)

    def chain(between=lambda: None):
        x = start
        for _ in range(20):
            for step in (
                lambda x: ok.matmul(x, weight),
                lambda x: ok.softmax(x, variant="split"),
                lambda x: ok.matmul(ok.sum(x, 0).expand(40, -1), weight),
            ):
                x = step(x)
                between()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    if in_a_graph:
        with torch.cuda.graph(graph):
            result = chain()
        graph.replay()
    else:
        torch.cuda._sleep(200_000_000)  # so that all the launches are queued
        result = chain()
    assert expected.isfinite().all() and torch.equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("current", ["none", "foreign"])
def test_a_launch_uses_pytorchs_context_and_restores_the_threads(current):
    from cuda.bindings import driver

    x, out = torch.ones(2, 100, device="cuda")
    ok.add(x, 1.0, out=out)

    def work():
        if current == "foreign":
            status, _ = driver.cuCtxCreate(*[None] * (torch.version.cuda >= "13"), 0, 0)
            assert not status
        before = driver.cuCtxGetCurrent()[1]
        ok.add(x, 2.0, out=out)
        assert int(driver.cuCtxGetCurrent()[1]) == int(before)
        if current == "foreign":
            driver.cuCtxDestroy(before)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
    assert out.eq(3).all()


GREEN = """
    from torch.cuda.green_contexts import GreenContext
    x, a = torch.zeros(1 << 20, device="cuda"), torch.randn(4096, 4096, device="cuda")
    rows, b = torch.randn(32, 151936, device="cuda", requires_grad=True), a.bfloat16()

    # Autograd's own threads are not in the green context, and do not wait for its default stream.
    torch.autograd.set_multithreading_enabled(False)

    def work():
        for value in (1.0, 2.0, 3.0):
            a @ a @ a  # This keeps the stream busy, so that a launch on another would be early.
            assert ok.relu(x.fill_(value)).eq(value).all()
            assert ok.relu(x.fill_(-value), backend="triton").eq(0).all()
        got, expected = ok.softmax(rows), rows.softmax(-1)
        torch.testing.assert_close(*(torch.autograd.grad(y, rows, rows) for y in (got, expected)))
        torch.testing.assert_close(ok.matmul(b, b), b @ b, atol=1, rtol=0.02)
        torch.cuda.current_stream().synchronize()

    work()
    contexts = [GreenContext.create(num_sms=sms, device_id=0) for sms in (8, 16, 32)]
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    "use",
    [
        "context.set_context(), work(), context.pop_context()",
        "torch.cuda.set_stream(context.Stream()), work()",
    ],
)
def test_a_green_context_gets_the_launches_and_plans_that_fit_it(use):
    script(f"{GREEN}\n    for context in contexts: {use}")


@pytest.mark.gpu
def test_the_driver_agrees_on_where_parameters_start():
    from opkiln.backends.cuda import driver, records

    x, device = torch.ones(256, 256, dtype=torch.bfloat16), torch.device("cuda", 0)
    runtime = runtime_for("cuda", device)
    for step in launches(plans_of(BY_NAME["matmul"], (x, x), runtime.target.arch)):
        function, cubin = runtime._load(step)
        assert records.first_parameter_offset(cubin) == driver.call(
            "cuFuncGetParamInfo", function, 0
        )


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    from opkiln.backends.cuda import driver

    monkeypatch.setattr(driver, "call", lambda name: 11080)
    with pytest.raises(ok.OpkilnError, match=r"for CUDA 11\.8; opkiln needs R525"):
        driver.check_version()


@pytest.mark.gpu
def test_a_tensor_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = random(1000, device="cuda:1")
    y = ok.relu(x)
    assert (y.device, torch.cuda.current_device()) == (x.device, 0) and torch.equal(y, x.relu())


@pytest.mark.gpu
@pytest.mark.caching
def test_strided_and_broadcast_inputs_are_read_in_place():
    x, row = random(2048, 4096, device="cuda").T, random(2048, device="cuda")
    for function in (lambda: ok.add(x, row), lambda: ok.softmax(x), lambda: ok.swiglu(x)):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        nbytes = function().nbytes
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= nbytes * 1.01
