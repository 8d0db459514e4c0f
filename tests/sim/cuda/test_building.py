"""Programs of several files, sizes set by -D, nvcc's verdict, and very large runs."""

import json
import re

import pytest
from helpers import opkiln_command as opkiln

from opkiln.core.errors import CompileError
from opkiln.sim.cuda import nvcc
from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.overrides import Overrides
from opkiln.sim.staging import Program
from opkiln.workbench.run import progress


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(files, *words):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return json.loads(opkiln("run", "--sim", "--json", *files, *words).stdout)

    monkeypatch.chdir(tmp_path)
    return run


def test_a_program_of_several_files(run):
    files = {
        "plain.c": "int in_c(void) { int new = 100; return new; }",
        "main.cu": """#include <cstdio>
            extern "C" int in_c();
            int in_cpp();
            __device__ int in_cuda(int);
            constexpr int kSize = 1 << 30;
            __global__ void k() { printf("%d\\n", in_cuda(kSize)); }
            int main(int, char** words) {
              printf("%d %d %s\\n", in_c(), in_cpp(), words[1]);
              k<<<1, 1>>>();
              cudaDeviceSynchronize();
            }""",
        "more.cu": "__device__ int in_cuda(int x) { return 2 * x; }",
        "host.cpp": "int in_cpp() { return 20; }",
    }
    document = run(files, "-DkSize=4", "-lm", "-lcudart", "--", "input.c")
    assert document["ok"] and document["stdout"] == "100 20 input.c\n8\n", document
    assert "not checked: OPKILN_ASK_NVCC is 0" in document["notes"][0]


@pytest.mark.parametrize(
    "before, after",
    [
        ("const int N = 1 << 30;", "const int N = 4;"),
        ("int M = 1, N = f(2,\n3), K = 5;", "int M = 1, N = 4\n, K = 5;"),
        ("enum { N = 9 };", "enum { N = 4 };"),
        ("int N = 64; int f() { int N = g(); }", "int N = 4; int f() { int N = g(); }"),
        ("template <int N = 8> void f(int N = 2) { N = 3; } // int N = 1;", None),
        ("#define N 8\nint N = 2;", None),
    ],
)
def test_what_a_definition_overrides(before, after):
    overrides = Overrides({"N": "4"}, [before])
    assert overrides.applied(before) == (after or before)
    assert overrides.macros == ({} if after else {"N": "4"})


@pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")
def test_what_nvcc_refuses_is_refused(run, monkeypatch):
    monkeypatch.delenv("OPKILN_ASK_NVCC")
    text = "int one() { return 1; }\n__global__ void k(int* x) { *x = one(); }\nint main() {}\n"
    problem = run({"a.cu": text})["problem"]
    assert re.search(r"a\.cu:2: error: calling a __host__ function", problem)
    assert "nvcc refuses this" in problem


@pytest.mark.full
@pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")
def test_a_library_for_a_gpu_is_built_by_the_rules_of_a_program(tmp_path):
    path = tmp_path / "it's.cu"
    path.write_text("template <class T> concept Any = true;\n__global__ void k(Any auto* x) {}")
    entry = 'extern "C" void entry(int* x) { k<<<1, 1>>>(x); }'
    assert nvcc.build_library(Program(path), entry, 90).startswith(b"\x7fELF")
    path.write_text("\nint x = nothing;")
    with pytest.raises(CompileError, match=r"it's\.cu:2: error: .*nothing"):
        nvcc.build_library(Program(path), "", 90)


@pytest.mark.full
def test_a_very_large_grid_is_checked_on_a_sample_that_has_its_last_block(run):
    text = """__global__ void k(int* x, int* y) {
          int sum = 0;
          for (int i = 0; i < 1024; ++i) sum += x[(i * 33 + threadIdx.x) % 1024];
          y[blockIdx.x * 256 + threadIdx.x] = sum;
        }
        int main() {
          int *x, *y;
          cudaMalloc(&x, 4096), cudaMemset(x, 0, 4096), cudaMalloc(&y, 1024 * 1024 - 4);
          k<<<1024, 256>>>(x, y);
          cudaDeviceReset();
        }"""
    document = run({"large.cu": text})
    (sample,), (finding,) = document["samples"], document["findings"]
    assert sample["blocks"] == 1024 > sample["checked_blocks"]
    assert (finding["kind"], finding["line"]) == ("out-of-bounds", 4)


@pytest.mark.full
def test_a_long_run_shows_progress(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0.1)
    (path := tmp_path / "slow.cu").write_text(
        "__global__ void endless() { while (clock64()) {} }\nint main() { endless<<<64, 1>>>(); }"
    )
    result = opkiln("run", "--sim", path, "--timeout", "1")
    assert re.search(r"launch 1, endless, is at \d+%", result.stderr)
