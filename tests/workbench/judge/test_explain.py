"""`opkiln explain` names the classic causes, and is quiet on tuned kernels."""

import json
from pathlib import Path

import pytest
from helpers import EXAMPLES, opkiln_command

from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.staging import Program
from opkiln.workbench.explain.subjects import explain_solution
from opkiln.workbench.judge import problems


def explain(*arguments):
    result = opkiln_command("explain", *arguments, "--sim", "--json")
    document = json.loads(result.stdout)
    assert result.exit_code == (not document["ok"])
    return document


def source_of(file, line):
    return Path(file).read_text().split("\n")[line - 1]


@pytest.mark.parametrize(
    "name, defines, causes",
    [
        ("vector-add", {}, {"host-sync": "cudaDeviceSynchronize"}),
        ("transpose", {}, {"uncoalesced": "y[c * rows + r]"}),
        ("transpose", {"TRANSPOSE": 2}, {"bank-conflict": "tile[j][i]"}),
        ("geglu", {}, {"double-math": "0.5 * b"}),
        ("matmul", {}, {"redundant-traffic": "sum +="}),
        ("dot-product", {}, {"occupancy": "<<<1, 256>>>", "narrow-access": "sum +="}),
    ],
)
def test_causes_come_ranked_with_their_lines(textbook, name, defines, causes):
    findings = explain_solution(problems.named(name), textbook(name, **defines), True, 60).findings
    assert [finding.kind for finding in findings] == list(causes)
    for finding in findings:
        assert causes[finding.kind] in source_of(finding.file, finding.line)
        assert finding.hint and "--variant" in finding.example


def test_a_wrong_solution_is_explained_as_wrong(textbook):
    explanation = explain_solution(
        problems.named("conv1d"), textbook("conv1d", MISTAKE=1), True, 60
    )
    assert "the kernel is flipped" in explanation.problem


@pytest.mark.skipif(not find_nvcc(), reason="registers come from nvcc")
def test_an_array_in_local_memory(tmp_path):
    (tmp_path / "k.cu").write_text(
        "__global__ void k(const float* x, float* y, int n) {\n"
        "  int i = blockIdx.x * 256 + threadIdx.x; float own[300]; if (i >= n) return;\n"
        "  for (int j = 0; j < 300; ++j) own[j] = j;\n"
        "  own[i % 300] = x[i]; y[i] = fmaxf(own[(i + n - n / 1 + 300 * n) % 300], 0.f); }\n"
        "void solve(const float* x, float* y, int n) { k<<<(n + 255) / 256, 256>>>(x, y, n); }"
    )
    findings = explain_solution(
        problems.named("relu"), Program(tmp_path / "k.cu"), True, 60
    ).findings
    assert findings[0].kind == "spill" and "1200 bytes" in findings[0].message


def test_the_extra_passes_of_a_bang_softmax_and_each_loops_share():
    document = explain(EXAMPLES / "bang" / "softmax.mlu")
    assert [finding["kind"] for finding in document["findings"]] == ["redundant-traffic"] * 2
    for finding in document["findings"]:
        assert "load(row, first)" in source_of(finding["file"], finding["line"])
        assert finding["likely_cost"] == 0.25
    rows, *passes = document["loops"]
    assert (rows["share"], len(passes)) == (1, 3)
    assert passes[0]["share"] < passes[1]["share"] < passes[2]["share"]


def test_a_whole_cuda_program():
    kinds = {finding["kind"] for finding in explain(EXAMPLES / "cuda" / "transpose.cu")["findings"]}
    assert {"uncoalesced", "bank-conflict"} <= kinds


@pytest.mark.parametrize(
    "arguments, kind",
    [
        ("transpose --variant naive", "uncoalesced"),
        ("silu --variant naive", "narrow-access"),
        ("softmax --variant naive", "redundant-traffic"),
        ("softmax --backend bang --variant three_pass", "redundant-traffic"),
    ],
)
def test_our_lowest_rungs(arguments, kind):
    assert kind in [finding["kind"] for finding in explain(*arguments.split())["findings"]]


QUIET = ["add", "transpose", "softmax", "softmax --backend bang", "add --backend bang"]
MORE = ["sum", "cumsum", "max_pool2d", "swiglu", "correlate", "max_pool2d --backend bang"]


@pytest.mark.parametrize(
    "arguments", QUIET + [pytest.param(m, marks=pytest.mark.full) for m in MORE]
)
def test_it_is_quiet_on_tuned_kernels(arguments):
    assert explain(*arguments.split())["findings"] == []


def test_it_is_quiet_on_a_tuned_solution():
    assert explain("vector-add", EXAMPLES / "judge" / "01-vector-add.cu")["findings"] == []
