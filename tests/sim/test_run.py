"""`opkiln run` on what people give it: odd files, refused code, crashes and endless loops."""

import codecs
import json
import re

import pytest
from helpers import python
from typer.testing import CliRunner

from opkiln import OpkilnError
from opkiln.cli import app
from opkiln.sim.staging import MOST_BYTES, read_source
from opkiln.workbench import child

HEADER = """\
#pragma once
// \u4e2d\u6587\u6ce8\u91ca
#define SIZE \\
  4
__global__ void fill(int* x) { x[threadIdx.x] = SIZE; }
inline void launch(int* x, int n) { fill<<<1, n>>>(x); }
"""
MAIN = """\
#include "my kernels.CUH"
#include "my kernels.CUH"
int main(int, char** arguments) {
  int* x;
  cudaMallocManaged(&x, 4 * SIZE);
  launch(x, atoi(arguments[1]));
  printf("\u7ed3\u679c %d\\n", x[0]);
}
"""


def opkiln(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def report(*arguments):
    result = opkiln("run", "--sim", "--json", *arguments)
    document = json.loads(result.stdout)
    assert document["schema"] == 1 and result.exit_code == (not document["ok"])
    return document


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("gbk"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
    ],
    ids=["bom", "gbk-crlf", "cr", "utf-16-crlf", "utf-16-unmarked"],
)
def test_files_as_people_save_them(tmp_path, save):
    (tmp_path / "saved.cu").write_bytes(save(HEADER))
    assert read_source(tmp_path / "saved.cu") == HEADER


def test_a_program_with_headers_macros_and_arguments_under_an_awkward_path(tmp_path):
    folder = tmp_path / 'it\'s \u4f5c\u4e1a $(1) "x"'
    (folder / "include").mkdir(parents=True)
    header, main = folder / "include" / "my kernels.CUH", folder / "MAIN FILE.CU"
    header.write_bytes(HEADER.replace("\n", "\r\n").encode("utf-16"))
    main.write_bytes(MAIN.encode("gbk"))
    command = (main, "-I", header.parent)
    assert report(*command, "--", "4")["stdout"] == "\u7ed3\u679c 4\n"
    assert report(*command, "-DSIZE=(2 + 3)", "--", "5")["stdout"] == "\u7ed3\u679c 5\n"
    (finding,) = report(*command, "--", "5")["findings"]
    assert list(finding) == ["kind", "severity", "file", "line", "message", "hint"]
    assert (finding["kind"], finding["file"], finding["line"]) == ("out-of-bounds", str(header), 5)
    assert report(*command, "--no-check", "--", "5")["ok"]


def test_output_goes_to_stdout_and_findings_to_stderr(tmp_path):
    (tmp_path / "a.cu").write_text(
        '__global__ void k() {}\nint main() { k<<<0, 1>>>(); puts("hi"); }'
    )
    done = python("-m", "opkiln", "run", "a.cu", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (1, "hi\n")
    assert "runs in the simulator" in done.stderr and "a.cu:2: error: bad-launch" in done.stderr


@pytest.mark.parametrize(
    "line, words",
    [
        ("__global__ void k() { int x = undeclared; }", "undeclared"),
        ('__global__ void k() { asm volatile("exit;"); }', 'does not run inline PTX: "exit;"'),
        ("#include <cub/cub.cuh>", "does not provide CUB"),
        ("#include <thrust/sort.h>", "does not provide Thrust"),
        ('#include "cublas_v2.h"', "does not provide cuBLAS"),
        ("#include <cuda_fp8.h>", "cuda_fp8.h"),
        ('#include "absent.h"', "absent.h"),
        ("void f() { cudaGraphLaunch(0, 0); }", "cudaGraphLaunch, the simulator does not provide"),
        ("void f() { cudaLaunchCooperativeKernel(); }", "does not model cooperative launches"),
        (
            "__global__ void __cluster_dims__(2, 1, 1) k() {}",
            "does not model thread-block clusters",
        ),
        ("__global__ void k() { __shared__ int x = 0; }", "cannot have an initializer"),
        ("__global__ void k() {} void f() { k<<<1, 1>>(); }", "a launch is written"),
        ("__global__ void k() { if (1) {", "has no partner"),
    ],
)
def test_what_does_not_compile_is_named_with_its_file_and_line(simulate, tmp_path, line, words):
    outcome = simulate(f"int main() {{}}\n/* two\nlines */\n{line}\n")
    assert outcome.status is None and not outcome.ok
    assert f"{tmp_path}/program.cu:4:" in outcome.problem and words in outcome.problem


def test_ptx_in_a_dead_branch_is_not_refused(simulate):
    assert simulate("""
        __global__ void k() {
        #if __CUDA_ARCH__ >= 900
          asm("exit;");
        #endif
          asm volatile("" ::: "memory");
        }
        int main() { k<<<1, 1>>>(); }
    """).ok


def test_a_file_with_no_main(simulate):
    assert "there is no main()" in simulate("__global__ void k() {}").problem


ENDINGS = """
    __global__ void loop(int* x) { for (int i = 0; ; i += 2) atomicMax(x, i); }
    __global__ void divide(int* x) { *x = 7 / *x; }
    __device__ int deep(int* x) { volatile int pad[64] = {*x}; return deep(x) + pad[0]; }
    __global__ void recurse(int* x) { *x = deep(x); }
    __global__ void nest(int* x) { divide<<<1, 1>>>(x); }
    int main(int, char** arguments) {
      int* x;
      cudaMallocManaged(&x, 4);
      puts("started");
      switch (*arguments[1]) {
        case 'l': loop<<<1, 1>>>(x); break;
        case 'd': divide<<<1, 1>>>(x); break;
        case 'r': recurse<<<1, 1>>>(x); break;
        case 'n': nest<<<1, 1>>>(x); break;
        case 's': return *(int*)(size_t)*x;
        case 'f': while (true) puts("flood");
        case 'm': while (true) *x += (size_t)memset(malloc(1 << 20), 1, 1 << 20);
        case 'e': return 3;
      }
    }
"""


@pytest.mark.parametrize(
    "case, problem, finding",
    [
        ("loop", "time limit of 0.5 s", ":1: error: timeout: loop: thread .0,0,0."),
        ("divide", "crashed", ":2: error: crash: .* divides an integer by zero"),
        ("recurse", "crashed", ":3: error: crash: recurse"),
        ("nest", "", ":5: error: bad-launch: .* dynamic parallelism"),
        ("segfault", "crashed: Segmentation fault", ":15: error: crash: host code"),
        ("flood", "printed more than", ""),
        ("memory", "memory", ""),
        ("exit", "exited with status 3", ""),
    ],
)
def test_a_bad_end_is_told_and_earlier_output_is_kept(
    simulate, monkeypatch, case, problem, finding
):
    monkeypatch.setattr(child, "MOST_OUTPUT", 1 << 16)
    monkeypatch.setattr(child, "most_memory", lambda: 200 << 20)
    outcome = simulate(ENDINGS, arguments=[case], seconds=0.5 if case == "loop" else 60)
    assert not outcome.ok and problem in (outcome.problem or "")
    assert re.search(finding, "".join(map(str, outcome.report.findings)))
    assert outcome.stdout.startswith("started\n")


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["absent.cu"], "no such file"),
        (["."], "not a regular file"),
        (["a.py"], "ends in .cu"),
        (["binary.cu"], "is not text"),
        (["huge.cu"], "larger than 4 MiB"),
        (["a.cu", "-D", "1X"], "NAME=VALUE"),
        (["a.cu", "-D", "X=1\n#include <y>"], "on one line"),
        (["a.cu", "-I", "absent"], "no such folder"),
        (["a.cu", "--timeout", "nan"], "positive"),
        (["a.cu", "--counters", "--no-check"], "drop --no-check"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    for name, data in {"a.cu": b"", "a.py": b"", "binary.cu": b"\x7fELF\2\1\1\0" * 9}.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "huge.cu").write_bytes(b" " * (MOST_BYTES + 1))
    error = opkiln("run", *arguments).exception
    assert isinstance(error, OpkilnError) and words in str(error)


def test_check_says_that_it_simulated():
    result = opkiln("check", "fnv1a", "--sim", "--dtype", "int32", "--json")
    records = json.loads(result.stdout)["results"]
    assert result.exit_code == 0 and records
    assert all(r["backend"] == "cuda" and r["simulated"] and r["passed"] for r in records)
