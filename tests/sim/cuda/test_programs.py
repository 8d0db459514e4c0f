"""Whole programs that check themselves: the language, the API and the examples."""

import contextlib
import importlib.util
import os
from pathlib import Path

import pytest
from helpers import python

from opkiln.backends.cuda.compiler import INCLUDE_DIRS
from opkiln.sim.cuda import nvcc
from opkiln.sim.cuda.toolkit import find_nvcc
from opkiln.sim.staging import Program
from opkiln.sim.toolchain import scratch_folder
from opkiln.workbench.run.program import Settings, run_on_hardware, run_simulated

PROGRAMS = Path(__file__).with_name("programs")
EXAMPLES = Path(__file__).parents[3] / "examples" / "cuda"
RIGHT = [
    *(PROGRAMS / f"{name}.cu" for name in ("language", "warps", "numbers", "api", "matrices")),
    *(PROGRAMS / f"{name}.cu" for name in ("runtime", "references", "cccl")),
    *sorted(EXAMPLES.glob("*.cu")),
]
each_program = pytest.mark.parametrize(
    "path",
    [pytest.param(p, id=p.stem, marks=[pytest.mark.full] * (p.stem == "cccl")) for p in RIGHT],
)


def program(path, **defines):
    return Program(path, defines, INCLUDE_DIRS)


@each_program
@pytest.mark.parametrize("check", [True, False], ids=["checked", "plain"])
def test_runs_right_with_no_findings(path, check):
    outcome = run_simulated(program(path), Settings(check=check))
    assert outcome.ok and not outcome.report.findings, outcome


def test_a_program_starts_while_another_threads_child_holds_our_open_files(tmp_path, monkeypatch):
    (path := tmp_path / "main.cu").write_text("int main() { return 3; }")
    assert run_simulated(program(path), Settings()).status == 3
    write_bytes = Path.write_bytes
    with contextlib.ExitStack() as inherited:

        def write_and_hold(file, data):
            write_bytes(file, data)
            inherited.enter_context(file.open("ab"))

        monkeypatch.setattr(Path, "write_bytes", write_and_hold)
        assert run_simulated(program(path), Settings()).status == 3


@each_program
@pytest.mark.gpu
@pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")
def test_a_gpu_prints_the_same(path):
    theirs, ours = (run(program(path), Settings()) for run in (run_on_hardware, run_simulated))
    assert theirs.ok and theirs.stdout == ours.stdout


@pytest.mark.full
@pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")
@each_program
def test_nvcc_accepts_it_too(path):
    with scratch_folder() as folder:
        assert nvcc.build_program(program(path), 80, folder).stat().st_size


def test_device_output_waits_for_a_synchronization():
    lines = run_simulated(program(PROGRAMS / "language.cu"), Settings()).stdout.splitlines()
    assert lines[:3] == [
        "the host speaks first",
        "speak: lane 0 says hello",
        "speak: lane 1 says world",
    ]


@pytest.mark.parametrize(
    "path, name, value, kind",
    [
        (EXAMPLES / "vector_add.cu", "GUARDED", "0", "out-of-bounds"),
        (EXAMPLES / "reduction.cu", "BARRIER", "0", "race"),
        (PROGRAMS / "matrices.cu", "NO_WAIT", "1", "missing-sync"),
    ],
)
def test_the_faults_that_a_macro_switches_on_are_found(path, name, value, kind):
    outcome = run_simulated(program(path, **{name: value}), Settings())
    assert {finding.kind for finding in outcome.report.errors} == {kind}
    assert outcome.status == 1


def test_counters_by_line():
    path = EXAMPLES / "transpose.cu"
    traffic = run_simulated(program(path), Settings(count=True)).report.traffic
    requests = 256 * 256 // 32
    assert {(row.width, row.requests, row.bytes) for row in traffic} == {
        (4, requests, 128 * requests)
    }
    per_request = {
        (row.kernel.removeprefix("transpose_"), row.space, row.access): (
            row.sectors + row.bank_conflicts
        )
        / requests
        for row in traffic
    }
    assert per_request["direct", "global", "load"] == 4
    assert per_request["direct", "global", "store"] == 32
    assert per_request["conflicted", "global", "store"] == 4
    assert per_request["conflicted", "shared", "load"] == 31
    assert per_request["padded", "shared", "load"] == 0
    worst = max(traffic, key=lambda row: row.bank_conflicts)
    assert "= tile[threadIdx.x][threadIdx.y]" in path.read_text().splitlines()[worst.line - 1]


def test_counters_of_wide_broadcast_and_long_running_accesses(simulate):
    outcome = simulate("traffic.cu", count=True)
    assert [
        (r.line, r.space, r.width, r.requests, r.sectors, r.bank_conflicts)
        for r in outcome.report.traffic
    ] == [
        (4, "global", 16, 1, 16, 0),
        (4, "shared", 16, 1, 0, 4),
        (6, "global", 16, 1, 16, 0),
        (6, "shared", 16, 1, 0, 0),
        (7, "global", 1, 3000, 3000, 0),
    ]


def other_compilers():
    yield pytest.param("g++ -DOKSIM_UCONTEXT", id="ucontext")
    if zig := importlib.util.find_spec("ziglang"):
        yield pytest.param(
            f"{Path(zig.origin).with_name('zig')} cc", id="zig", marks=pytest.mark.full
        )


@pytest.mark.parametrize("compiler", list(other_compilers()))
@pytest.mark.full
def test_other_ways_to_build_the_simulator(compiler):
    command = ["-m", "opkiln", "run", "--sim"]
    right = python(*command, PROGRAMS / "warps.cu", CXX=compiler)
    assert right.returncode == 0 and "warning" not in right.stderr, right.stderr
    faulty = python(*command, EXAMPLES / "reduction.cu", "-DBARRIER=0", CXX=compiler)
    assert "reduction.cu:18: error: race" in faulty.stderr


@pytest.mark.full
def test_the_cc_extra_alone_gives_findings_their_lines():
    pytest.importorskip("ziglang")
    pytest.importorskip("symbolic")
    command = ["-m", "opkiln", "run", "--sim", EXAMPLES / "reduction.cu", "-DBARRIER=0"]
    faulty = python(*command, PATH=os.devnull, CXX="")
    assert "reduction.cu:18: error: race" in faulty.stderr
