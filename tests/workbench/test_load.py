"""`ok.load`, `--with` and `ok.bench`."""

import json
from pathlib import Path

import pytest
import torch
from helpers import EXAMPLES, ROOT, opkiln_command, python, random

import opkiln as ok
from opkiln.workbench.user_code.loading.extension import _ExtensionBuilds

OWN = ROOT / "tests" / "kernels" / "own.cu"
EXTENSION = EXAMPLES / "own" / "add.cu", EXAMPLES / "own" / "bind.cpp"
JOINED = f"{EXTENSION[0]},{EXTENSION[1]}:add_cuda"


def test_host_functions_and_kernels(device):
    m, (a, b, c) = ok.load(OWN), random(3, 1000, device=device)
    m.solve(a, b, c, 1000)
    assert torch.equal(c, a + b) and m.twice(21) == 42
    m.scale[4, (256, 1)](c, 2, 1000)
    assert torch.equal(c, 2 * (a + b))


def test_arguments_are_checked_against_the_signature():
    m, x = ok.load(OWN), random(64)
    for call, words in [
        (lambda: m.solve(x, x, x), "takes 4 arguments, got 3"),
        (
            lambda: m.solve(x, x.double(), x, 1),
            "`const float. b` takes a float32 tensor, got float64",
        ),
        (lambda: m.solve(x[::2], x, x, 1), "contiguous"),
        (lambda: m.solve(x, x, 3, 1), "takes a tensor, got int"),
        (lambda: m.solve(x, x, x, 2**31), "an integer from -2147483648"),
        (lambda: m.solve(x, x, x, 1.5), "got 1.5"),
        (lambda: m.solve(x, x, x.to("meta"), 1), "is on meta"),
        (lambda: m.scale(x, 1.0, 1), "is a kernel"),
        (lambda: m.scale[1](x, 1.0, 1), "a launch is"),
        (lambda: m.scale[1, 2048](x, 1.0, 1), "bad-launch"),
        (lambda: m.scale[1, 128](x, 1.0, 65), "own.cu:5: error: out-of-bounds"),
        (lambda: m.generic, "it is a template"),
        (lambda: m.solv, "did you mean 'solve'"),
        (lambda: ok.load(OWN.with_suffix(".py")), "no such file"),
    ]:
        with pytest.raises(ok.OpkilnError, match=words):
            call()


def test_bang_c():
    m, x, y = ok.load(EXAMPLES / "judge" / "07-leaky-relu.mlu"), random(50000), torch.zeros(50000)
    m.leaky_relu[4, "Union1"](x, y, 50000)
    torch.testing.assert_close(y, torch.nn.functional.leaky_relu(x))


def test_instances_of_templates_in_a_header(tmp_path):
    (tmp_path / "k.cuh").write_text(
        "#pragma once\n"
        "template <class T, int kTimes = 2> __global__ void scale(T* x) { *x *= kTimes; }"
    )
    m, x = ok.load(tmp_path / "k.cuh"), torch.ones(1, dtype=torch.int64)
    m["scale<int64_t, 3>"][1, 1](x)
    assert x.item() == 3
    for name, words in [("scale<float>", "takes a float32 tensor"), ("scal<int>", "mean 'scale'")]:
        with pytest.raises(ok.OpkilnError, match=words):
            m[name][1, 1](x)


def test_an_ordinary_extension(device):
    m, (a, b, c) = ok.load(*EXTENSION), random(3, 2000, device=device)
    m.add_cuda(a, b, c, 2000)
    assert torch.equal(c, a + b)
    with pytest.raises(RuntimeError, match="out has 2000 elements, and n is 3"):
        m.add_cuda(a, b, c, 3)


def test_an_extension_that_allocates_dispatches_and_returns(tmp_path):
    (tmp_path / "k.cu").write_text(
        """#include <torch/extension.h>
        #include <ATen/cuda/CUDAContext.h>
        template <class T> __global__ void k(const T* x, T* y, T* total) {
          y[threadIdx.x] = 2 * x[threadIdx.x], atomicAdd(total, x[threadIdx.x]); }
        std::vector<torch::Tensor> f(const torch::Tensor& given) {
          auto x = given.contiguous(), y = torch::empty_like(x);
          auto total = torch::zeros({1}, x.options());
          AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "f", ([&] {
            k<scalar_t><<<1, x.numel(), 0, at::cuda::getCurrentCUDAStream()>>>(
                x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), total.data_ptr<scalar_t>()); }));
          return {y.view({-1}), total}; }
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("f", f, py::arg("x")); }"""
    )
    f, x = ok.load(tmp_path / "k.cu").f, torch.arange(6.0, dtype=torch.float64).view(2, 3).T
    assert [each.tolist() for each in f(x)] == [[0, 6, 2, 8, 4, 10], [15]]
    with pytest.raises(ok.OpkilnError, match="not implemented for Long"):
        f(x.long())


@pytest.mark.parametrize(
    "heading, words",
    [("", "nothing defines cudaCheckError"), ("void cudaCheckError();", "defined nowhere")],
)
def test_an_undefined_helper(tmp_path, heading, words):
    (tmp_path / "k.cu").write_text(f"{heading}\nvoid f() {{ cudaCheckError(); }}")
    with pytest.raises(ok.OpkilnError, match=f"cudaCheckError.*{words}|{words}"):
        ok.load(tmp_path / "k.cu")


def results(*arguments, status=0):
    result = opkiln_command(*arguments, "--json")
    assert result.exit_code == status and result.stdout, result.exception
    return json.loads(result.stdout)


def test_check_with_each_language():
    guests = (JOINED, f"{OWN}:solve", EXAMPLES / "own" / "add.py", f"{OWN}:all_but_the_last")
    options = [word for guest in guests for word in ("--with", guest)]
    *right, wrong = results("check", "add", *options, "--sim", status=1)["results"]
    assert [(each["backend"], each["passed"] > 4, each["failures"]) for each in right] == [
        (language, True, []) for language in ("cuda", "cuda", "triton")
    ]
    assert "1 of 4096 elements are wrong" in str(wrong["failures"])
    mlu = EXAMPLES / "judge" / "07-leaky-relu.mlu"
    assert results("check", "leaky_relu", "--with", mlu)["results"][0]["passed"] > 4


def test_a_python_function_is_checked_backward_too(tmp_path):
    (tmp_path / "f.py").write_text(
        "import torch\n"
        "def right(x, dim): return torch.softmax(x, dim)\n"
        "def wrong(x, dim): return torch.softmax(x, dim).detach() + (x - x.detach()).nan_to_num()\n"
        "def odd(x, p, q, r): pass\n"
        "def endless(x):\n    while True: pass"
    )
    assert results("check", "softmax", "--with", f"{tmp_path}/f.py:right")["ok"]
    (wrong,) = results("check", "softmax", "--with", f"{tmp_path}/f.py:wrong", status=1)["results"]
    assert {failure["direction"] for failure in wrong["failures"]} == {"backward"}
    for name, words in [
        (":odd", "f(x, out, n)"),
        ("", "say which function"),
        (":endless", "time limit"),
    ]:
        command = ("check", "softmax", "--with", f"{tmp_path}/f.py{name}", "--timeout", "3")
        assert words in str(opkiln_command(*command).exception)


def test_a_pytorch_function_that_names_the_gpu_is_checked_on_a_simulated_one(tmp_path):
    (tmp_path / "f.py").write_text("def relu(x): return x.cuda().relu()")
    result = opkiln_command("check", "relu", "--with", tmp_path / "f.py", "--sim")
    assert result.exit_code == 0 and "ran on the simulated GPU" in result.stdout, result.exception


def test_a_triton_kernel_that_reads_past_its_input_fails_check(tmp_path):
    (tmp_path / "f.py").write_text(
        "import triton\nimport triton.language as tl\n"
        "@triton.jit\ndef kernel(x, y, n):\n"
        "    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)\n"
        "    tl.store(y + at, tl.maximum(tl.load(x + at), 0), at < n)\n"
        "def relu(x, out, n):\n    kernel[(triton.cdiv(n, 4096),)](x, out, n)\n"
    )
    result = opkiln_command("check", "relu", "--with", tmp_path / "f.py", "--sim")
    assert result.exit_code == 1 and "f.py:6: error: out-of-bounds: kernel" in result.stdout


@pytest.mark.full
def test_a_build_does_not_count_against_the_time_limit(tmp_path):
    (tmp_path / "f.py").write_text(
        "import time\nfrom opkiln.workbench.process.worker import off_the_clock\n"
        "with off_the_clock():\n    time.sleep(4)\nraise ValueError('built')\n"
    )
    result = opkiln_command("check", "relu", "--with", tmp_path / "f.py", "--timeout", "3")
    assert "ValueError: built" in str(result.exception)


def test_an_extension_is_built_after_a_killed_build(monkeypatch, tmp_path):
    def build(name, sources, build_directory, is_python_module):
        (Path(build_directory) / "lock").touch(exist_ok=False)
        return name

    program = ok.load(*EXTENSION).add_cuda.program
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch.utils.cpp_extension.load", build)
    assert _ExtensionBuilds(program).real == _ExtensionBuilds(program).real


def test_one_table_of_the_users_and_ours():
    guests = ("--with", JOINED, "--with", f"{EXAMPLES}/own/add.py:add")
    rows = results("bench", "add", *guests, "--shape", "2^10..2^12:4", "--timeout", "300")[
        "results"
    ]
    assert [row["shape"] for row in rows] == [[1024], [4096]]
    for row in rows:
        names = [entry["name"] for entry in row["entries"] if entry["status"] == "ok"]
        assert names[:4] == ["add.cu:add_cuda", "add.py:add", "opkiln", "PyTorch"]
        assert all(bool(entry["median_us"]) != entry["simulated"] for entry in row["entries"][:4])


def test_bench_from_python():
    def mine(a, b, out):
        torch.add(a, b, out=out)

    table = ok.bench(ok.add, mine, lambda a, b: a - b, shapes=[(3, 500)])
    assert [entry["status"] for entry in table.rows[0]["entries"][:3]] == ["ok", "wrong", "ok"]
    assert "mine" in str(table) and "&lt;lambda&gt;" in table._repr_html_()
    assert ok.bench("relu", shapes="1k", dtypes=torch.float32).rows[0]["shape"] == (1000,)


def test_bench_of_a_file_does_not_run_the_callers_script_again(tmp_path):
    (tmp_path / "mine.py").write_text("def relu(x): return x.relu()")
    (tmp_path / "main.py").write_text(
        "import opkiln as ok\n"
        "open('runs', 'a').write('once')\n"
        "print(ok.bench('relu', 'mine.py', shapes=[64]).rows[0]['entries'][0]['status'])\n"
    )
    done = python("main.py", cwd=tmp_path)
    assert (done.stdout, (tmp_path / "runs").read_text()) == ("ok\n", "once"), done.stderr


def test_explain_splits_a_textbook_adds_loss():
    document = results("explain", "add", "--with", JOINED)
    assert [(each["kind"], each["line"]) for each in document["findings"]] == [("host-sync", 14)]
    assert 0 < document["causes"]["narrow-access"] < document["causes"]["the rest"]
