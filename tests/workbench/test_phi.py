"""Kernels for Paddle's PHI, built against the installed Paddle."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, opkiln_command

from opkiln import OpkilnError
from opkiln.workbench.scaffolds import new
from opkiln.workbench.user_code.guests.phi import build

KERNELS = Path(__file__).with_name("phi_kernels")
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("paddle"), reason="needs Paddle")


def phi(command, name, path, status=0, *more):
    result = opkiln_command(command, name, "--with", path, "--json", "--timeout", "300", *more)
    assert result.exit_code == status and result.stdout, result.exception
    return json.loads(result.stdout)["results"]


@pytest.mark.full
@pytest.mark.parametrize("name, dtypes", [("trace", 7), ("reshape", 4)])
def test_the_phi_examples_on_real_paddle(name, dtypes):
    folder = ROOT / "examples" / "phi" / name
    files = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    assert files == new.files_of(name, style="phi")
    records = phi("check", name, folder)
    assert [record["simulated"] for record in records] == [False] * dtypes + [True] * dtypes
    assert all(record["passed"] > 5 for record in records)
    # reshape only copies, through Paddle's library.
    assert any("launched no kernel" in note for note in records[-1]["notes"]) == (name == "reshape")


@pytest.mark.full
@pytest.mark.parametrize("name", ["trace", "reshape"])
def test_a_phi_kernel_is_timed_beside_paddles_own(name):
    entries = phi("bench", name, ROOT / "examples" / "phi" / name)[0]["entries"]
    assert [(entry["name"], entry["median_us"] > 0) for entry in entries[:2]] == [
        (name, True),
        ("Paddle", True),
    ]


@pytest.mark.full
def test_a_wrong_phi_gradient_is_not_covered_by_paddles_own(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "phi" / "trace", tmp_path / "my trace")
    source = folder / "cpu" / "trace_grad_kernel.cc"
    source.write_text(source.read_text().replace("dims(), offset", "dims(), -offset"), "utf-16")
    failures = [each for record in phi("check", "trace", folder, 1) for each in record["failures"]]
    assert {failure["direction"] for failure in failures} == {"backward"}


@pytest.mark.full
@pytest.mark.parametrize("like", ["trace", "reshape"])
def test_a_phi_kernel_that_paddle_does_not_have(tmp_path, like):
    new.write(tmp_path, new.files_of("my_op", like, "phi"))
    assert all(record["passed"] for record in phi("check", "my_op", tmp_path))
    assert [entry["name"] for entry in phi("bench", "my_op", tmp_path)[0]["entries"]] == [
        tmp_path.name,
        "PyTorch",
    ]


def test_every_kind_of_argument_with_eigen_and_glog():
    (record,) = phi("check", "blend", KERNELS)
    assert record["passed"] == 2
    assumed, left_out = record["notes"]
    assert "lacks bool is_test, so it was false" in assumed
    assert left_out.startswith("not checked") and "others.cc" in left_out


@pytest.mark.full
def test_a_list_of_outputs():
    assert phi("check", "rows", KERNELS)[0]["passed"] == 1


@pytest.mark.full
@pytest.mark.parametrize(
    "name, words",
    [("relu", "holds no memory"), ("silu", "call dev_ctx.Alloc"), ("sigmoid", "outside an output")],
)
def test_a_kernel_that_misuses_its_output(name, words):
    (record,) = phi("check", name, KERNELS, 1)
    assert not record["passed"] and all(words in each["message"] for each in record["failures"])


@pytest.mark.full
def test_arguments_that_differ_from_the_contracts_are_one_error():
    error = opkiln_command("check", "softmax", "--with", KERNELS).exception
    assert isinstance(error, OpkilnError) and "nothing for float heat" in str(error)
    assert "softmax(Tensor x, int axis, float heat) -> (Tensor out)" in str(error)


@pytest.mark.full
def test_a_gpu_kernel_that_overruns_is_found_at_its_line(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "phi" / "trace", tmp_path / "trace")
    source = folder / "gpu" / "trace_kernel.cu"
    source.write_text(source.read_text().replace("ctx, out->numel()", "ctx, out->numel() + 1"))
    (record,) = phi("check", "trace", source, 1, "--dtype", "float32")
    messages = [failure["message"] for failure in record["failures"]]
    assert not record["passed"] and all("trace_functor.h:" in each for each in messages)
    assert all("out-of-bounds" in each for each in messages)


@pytest.mark.full
def test_a_gpu_file_that_does_not_compile_fails_beside_the_cpus_kernel(tmp_path):
    folder = shutil.copytree(KERNELS, tmp_path / "kernels")
    (folder / "broken.cu").write_text("this is not C++\n")
    on_cpu, on_gpu = phi("check", "rows", folder, 1)
    assert on_cpu["passed"] and not on_gpu["passed"]
    assert "broken.cu:1" in on_gpu["failures"][0]["message"]
    assert not on_gpu["simulated"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["relu", "leaky_relu", "add", "sum"])
def test_gpu_kernels_on_paddles_helpers(name):
    (record,) = phi("check", name, KERNELS.with_name("phi_gpu_kernels"))
    assert record["simulated"] and record["passed"] > 10 and not record["notes"]


def registering(folder, name, header, kernel):
    """Write a file that registers a kernel which is defined in one of Paddle's own headers."""
    includes = ("backends/cpu/cpu_context.h", "core/kernel_registry.h", f"kernels/impl/{header}")
    text = "".join(f'#include "paddle/phi/{each}"\n' for each in includes)
    text += f"PD_REGISTER_KERNEL({name}, CPU, ALL_LAYOUT, phi::{kernel}, float) {{}}\n"
    (folder / "kernel.cc").write_text(text)
    return folder / "kernel.cc"


@pytest.mark.full
def test_paddles_own_matmul_builds_with_its_blas(tmp_path):
    source = registering(tmp_path, "matmul", "matmul_kernel_impl.h", "MatmulKernel")
    (record,) = phi("check", "matmul", source)
    assert record["passed"] > 10 and not record["as_in_paddle"]


@pytest.mark.full
def test_paddles_own_softmax_passes_and_its_clipping_is_told(tmp_path):
    source = registering(tmp_path, "softmax", "softmax_kernel_impl.h", "SoftmaxKernel")
    (record,) = phi("check", "softmax", source)
    assert "extremes" in [each["case"] for each in record["as_in_paddle"]]


@pytest.mark.full
def test_a_header_is_found_through_an_include_folder(tmp_path):
    (tmp_path / "far").mkdir()
    shutil.copy(KERNELS / "others.cc", tmp_path / "far" / "kernels.h")
    shutil.copy(KERNELS / "contract.py", tmp_path)
    text = "#include <kernels.h>\n#if 0\nPD_REGISTER_KERNEL(rows, CPU\n#endif\n"
    (tmp_path / "rows.cc").write_text(text)
    error = opkiln_command("check", "rows", "--with", tmp_path).exception
    assert "give the folder that has kernels.h with -I" in str(error)
    assert phi("check", "rows", tmp_path, 0, "-I", tmp_path / "far")[0]["passed"] == 1


@pytest.mark.parametrize(
    "log, package",
    [
        ("a.h:1:10: fatal error: unsupported/Eigen/CXX11/Tensor: No such file", "cmeel-eigen"),
        ("a.h:1:10: fatal error: 'mkl.h' file not found", "mkl-include"),
    ],
)
def test_a_missing_library_is_named_with_its_package(log, package):
    assert f"pip install {package}" in str(build.explained(log))
