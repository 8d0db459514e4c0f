"""`opkiln run` of Python. A simulated GPU lasts as long as its process, so each test starts one."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import EXAMPLES, opkiln_command, python

HERE = Path(__file__).parent


def run(*arguments):
    result = opkiln_command("run", "--sim", "--json", *arguments)
    assert result.stdout, result.exception
    return json.loads(result.stdout)


def run_suite(*names):
    """Return the kinds of error that a suite met. Its own tests must all pass."""
    files = [HERE / f"inside_{name}.py" for name in names]
    result = run("--arch", "sm_86", "-m", "pytest", "--noconftest", "-pno:cacheprovider", *files)
    assert result["status"] == 0, result["stdout"] + result["stderr"]
    assert re.search(r"= \d+ passed", result["stdout"]) and "skipped" not in result["stdout"]
    errors = {each["kind"] for each in result["findings"] if each["severity"] == "error"}
    assert result["ok"] == (not errors)  # An error fails the run even if the script caught it.
    return errors


def test_tensors_extensions_and_triton():
    errors = run_suite("device", "load_inline", "triton")
    assert errors == {"out-of-bounds", "uninitialized", "race", "unsupported"}


@pytest.mark.full
def test_the_tuner_the_limits_of_triton_and_torch_compile():
    assert not run_suite("compilers")


@pytest.mark.full
def test_an_extension_that_needs_pytorchs_headers():
    assert run_suite("pytorchs_headers") == {"out-of-bounds"}


@pytest.mark.full
def test_the_example_of_a_test_suite():
    result = run("-m", "pytest", "-pno:cacheprovider", EXAMPLES / "python")
    assert result["ok"] and "4 passed" in result["stdout"]


@pytest.mark.full
def test_a_package_that_setup_py_builds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "k.cu").write_text(
        "#include <Python.h>\n"
        '__global__ void say() { printf("%d from the device\\n", NUMBER); }\n'
        'PyModuleDef definition = {PyModuleDef_HEAD_INIT, "said"};\n'
        "PyMODINIT_FUNC PyInit_said() {\n"
        "  say<<<1, 1>>>(), cudaDeviceSynchronize();\n"
        "  return PyModule_Create(&definition);\n}"
    )
    (tmp_path / "setup.py").write_text(
        "from setuptools import setup\n"
        "from torch.utils.cpp_extension import BuildExtension, CUDAExtension\n"
        "said = CUDAExtension('said', ['k.cu'], extra_compile_args={'nvcc': ['-DNUMBER=7']})\n"
        "setup(name='said', ext_modules=[said], cmdclass={'build_ext': BuildExtension})"
    )
    (tmp_path / "use.py").write_text("import torch, said")
    assert run("setup.py", "--", "build_ext", "--inplace")["ok"]
    assert run("use.py")["stdout"] == "7 from the device\n"


@pytest.mark.full
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, PyTorch builds it")
def test_load_gives_an_operator_cpu_tensors(tmp_path):
    (tmp_path / "k.cu").write_text(
        "#include <torch/library.h>\n#include <ATen/core/Tensor.h>\n"
        "bool mark(const at::Tensor& x) { return x.fill_(3).is_cuda(); }\n"
        'TORCH_LIBRARY(marks, m) { m.def("mark", &mark); }'
    )
    code = (
        "import opkiln, sys, torch; opkiln.load(sys.argv[1]); x = torch.ones(1);"
        "print(torch.ops.marks.mark(x), x)"
    )
    assert python("-c", code, tmp_path / "k.cu").stdout == "True tensor([3.])\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_runs_as_under_python(tmp_path, encoding):
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    text = "import sys, beside\r\nprint(__name__, beside.WORD, 'é', sys.argv[1:])\r\n1 / 0\r\n"
    (tmp_path / "my script.py").write_bytes(text.encode(encoding))
    result = run(tmp_path / "my script.py", "--", "--json", "a b")
    assert result["stdout"] == "__main__ found é ['--json', 'a b']\n"
    assert (result["status"], result["ok"]) == (1, False)
    assert re.findall(r'File ".*/(.*)", line (\d+)', result["stderr"]) == [("my script.py", "3")]


@pytest.mark.full
def test_a_script_that_hangs_says_where(tmp_path):
    (tmp_path / "s.py").write_text("import time\ntime.sleep(100)")
    result = run(tmp_path / "s.py", "--timeout", "4")
    assert "time limit" in result["problem"] and 's.py", line 2' in result["stderr"]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["absent.py"], "no such file"),
        (["-m", "two words"], "name of a module"),
        ([__file__, "--counters"], "--counters is for CUDA"),
        ([__file__, "--arch", "mtp_372"], "unknown architecture"),
    ],
)
def test_bad_usage(arguments, words):
    assert words in str(opkiln_command("run", *arguments).exception)


@pytest.mark.full
def test_the_plain_interpreter_takes_an_address_of_32_bits(tmp_path):
    (tmp_path / "s.py").write_text(
        "from opkiln.backends.triton.child.corrections import Builder, TensorHandle, numpy, tl\n"
        "low = TensorHandle(numpy.array([0x80001000], numpy.uint32), tl.int64)\n"
        "print(hex(Builder().create_int_to_ptr(low, tl.pointer_type(tl.float32)).data.item()))"
    )
    assert python(tmp_path / "s.py").stdout == "0x80001000\n"
