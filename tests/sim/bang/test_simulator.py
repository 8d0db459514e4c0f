"""The BANG C simulator on whole programs."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, marked_findings, opkiln_command, script

from opkiln import OpkilnError
from opkiln.core.host_compiler import find_compiler
from opkiln.sim.bang import stand_in
from opkiln.sim.staging import Program
from opkiln.workbench.run.program import Settings, run_simulated

PROGRAMS = Path(__file__).with_name("programs")
EXAMPLES = ROOT / "examples" / "bang"
CASES = marked_findings(PROGRAMS / "findings.mlu")
pytestmark = pytest.mark.usefixtures("built_once")


def simulate(name, *arguments, arch=None, **settings):
    return run_simulated(Program(PROGRAMS / name, arch=arch), Settings(arguments, **settings))


@pytest.mark.parametrize("name", CASES)
def test_findings_are_those_marked_whatever_the_order_of_tasks(name):
    assert bool(CASES[name]) != name.startswith("right_")
    for seed in (0, 1):
        outcome = simulate("findings.mlu", name, seed=seed)
        findings = outcome.report.findings
        assert [(f.kind, f.severity) for f in findings] == [mark[:2] for mark in CASES[name]]
        for finding, (_, _, line) in zip(findings, CASES[name], strict=True):
            assert line == finding.line or f"line {line}" in finding.message
        assert outcome.status == 0
        assert outcome.ok == all(severity == "warning" for _, severity, _ in CASES[name])


def test_a_task_count_that_misfits_is_an_error_code_too():
    assert simulate("findings.mlu", "misfit").stdout == "100006 100006\n"


def test_an_overflow_names_the_sizes_and_depends_on_the_architecture():
    (finding,) = simulate("findings.mlu", "overflow").report.findings
    assert re.search(
        r"560000 bytes .* 524288.* large \(400000\), small \(160000\)", finding.message
    )
    assert not simulate("findings.mlu", "overflow", arch=372).report.findings
    (finding,) = simulate("findings.mlu", "sum_over_the_tail", arch=372).report.findings
    assert finding.kind == "unsupported" and "__bang_sum" in finding.message


def test_the_language_and_the_api():
    outcome = simulate("language.mlu")
    assert outcome.ok and not outcome.report.findings, outcome
    estimate = sum(kernel.estimated_us for kernel in outcome.report.kernels)
    assert float(outcome.stdout) == pytest.approx(estimate, abs=0.1)


def test_the_estimate_ranks_the_usual_experiments():
    ways = ("fused", "unfused", "tiny", "one task", "skewed")
    reports = {way: simulate("model.mlu", way).report for way in ways}
    times = {way: sum(k.estimated_us for k in reports[way].kernels) for way in ways}
    assert all(times[way] > 1.5 * times["fused"] for way in ways[1:])
    assert times["one task"] > times["skewed"]
    (fused,), (skewed,) = reports["fused"].kernels, reports["skewed"].kernels
    assert fused.balance > 0.8 and skewed.balance < 0.1
    assert (fused.gdram_bytes, fused.least_gdram_bytes, fused.nram_bytes) == (2**24, 2**24, 2**15)
    load, add, _, store = reports["fused"].lines
    assert (load.line, load.gdram_read, load.copies, store.gdram_written) == (13, 2**23, 256, 2**23)
    assert (add.vector_calls, add.vector_elements) == (256, 2**21)


def test_the_intrinsics_of_production_kernels():
    outcome = simulate("production.mlu")
    assert outcome.ok and not outcome.report.findings and outcome.stdout == "done\n", outcome


def problem_of(tmp_path, kernel, before=""):
    """The kernel's code is on line 3."""
    source = tmp_path / "k.mlu"
    head = f"{before} __mlu_entry__ void k() {{\n__nram__ float a[64];"
    source.write_text(f"{head}\n{kernel}\n}}\nint main() {{}}")
    return run_simulated(Program(source), Settings()).problem


def slow(*row):
    return pytest.param(*row, marks=pytest.mark.full)


@pytest.mark.parametrize(
    "before, code, words",
    [
        ("", "__bang_maxpool(a, a, 1, 3, 8, 8, 2, 2, 2, 2, 0, 0);", "no batch and no padding"),
        ("", "__bang_frobnicate(a);", "the simulator does not provide it"),
        ("", "float (*const f)(float) = nullptr;", "function pointer"),
        ("using F = int (*)();", "F f;", "function pointer"),
        ("", "static int calls;", "static variable"),
        ("float one() { return 1; }", "a[0] = one();", "calls the host function one"),
        slow("int n, m = 2;", "a[0] = m;", "uses the host variable m"),
        slow("struct S { int f() { return 1; } };", "a[0] = S().f();", "host function f"),
        slow("", "__bang_pow2((half*)a, (half*)a, 4);", "takes no half"),
        slow("", "__bang_active_tanh((int*)a, (int*)a, 4);", "takes no integers"),
        slow("", "__bang_nan_maxpool(a, a + 8, 1, 2, 2, 2, 2);", "only the form that ends"),
        slow("", "__bang_float2half_rn((half*)a, a, 4, 0);", "with no position"),
    ],
)
def test_what_cncc_would_refuse_does_not_compile_and_says_why(tmp_path, before, code, words):
    problem = problem_of(tmp_path, code, before)
    assert words in problem and f"{tmp_path / 'k.mlu'}:3" in problem


@pytest.mark.full
def test_device_code_may_use_constants_and_shadow_the_hosts_names(tmp_path):
    host = "int n; const int m = 2; constexpr int f() { return 1; } int g() { return n; }"
    kernel = "int n = 1; auto g = [] { return 1; }; static const int c = 1;"
    assert problem_of(tmp_path, f"{kernel} a[0] = n + m + f() + g() + c;", host) is None


@pytest.mark.full
def test_spaces_pasted_from_a_web_page_are_spaces_except_in_strings(tmp_path):
    assert problem_of(tmp_path, 'static_assert(sizeof\u00a0"\u00a0" ==\u30003);') is None


def test_a_sweep_overrides_macros_and_the_task_type():
    sweeps = ("--sweep", "TILE=8192,(1 << 18)", "--sweep", "task_type=block,Union8")
    result = opkiln_command("run", PROGRAMS / "model.mlu", *sweeps, "--json", "--", "fused")
    runs = json.loads(result.stdout)["runs"]
    kinds = [[finding["kind"] for finding in run["findings"]] for run in runs]
    assert kinds == [[], ["bad-launch"], ["nram-overflow"], ["bad-launch"]]
    assert runs[2]["defines"] == {"TILE": "(1 << 18)", "TASK_TYPE": "block"}
    assert result.exit_code == 1


@pytest.mark.full
def test_a_sweeps_row_says_when_its_finding_is_an_error():
    sweep = ("--sweep", "TILE=(1 << 18)", "--", "fused")
    assert "(error)" in opkiln_command("run", PROGRAMS / "model.mlu", *sweep).stdout


def test_host_code_is_constructed_once_and_cannot_touch_device_memory():
    outcome = simulate("host.mlu")
    (finding,) = outcome.report.findings
    assert outcome.stdout == "constructed\n7\n" and outcome.status == 1
    assert (finding.kind, finding.line) == ("out-of-bounds", 23) and "host code" in finding.message


@pytest.mark.parametrize(
    "arguments, words",
    [
        (("--sweep", "TILES=1,2"), "did you mean 'TILE'"),
        (("--sweep", "TILE"), "NAME=A,B"),
        (("--sweep", "TASK_TYPE=Union3"), "unknown task type"),
        (("--arch", "mtp_270"), "mtp_592, mtp_372"),
    ],
)
def test_bad_usage(arguments, words):
    error = opkiln_command("run", PROGRAMS / "model.mlu", *arguments).exception
    assert isinstance(error, OpkilnError) and words in str(error)


def experiments():
    page = (ROOT / "docs" / "bang.md").read_text()
    return re.findall(r"\| `run (\w+\.mlu)([^`]*)` \| (\d) \| ([^|]*)\|", page)


@pytest.mark.parametrize(
    "file, options, status, expected",
    [pytest.param(*row, marks=[pytest.mark.full] * ("--sweep" in row[1])) for row in experiments()],
)
def test_the_experiments_of_the_manual(file, options, status, expected):
    result = opkiln_command("run", EXAMPLES / file, *options.split(), "--sim", "--json")
    document = json.loads(result.stdout)
    runs = document.get("runs", [document])
    assert result.exit_code == int(status)
    kinds = {finding["kind"] for run in runs for finding in run["findings"]}
    assert kinds == set(re.findall(r"`([a-z-]+)`", expected))
    times = {f"{k['estimated_us']:.0f}" for run in runs for k in run["kernels"]}
    assert set(re.findall(r"(\d+) us", expected)) <= times


def test_every_example_has_an_experiment():
    assert {file for file, *_ in experiments()} == {path.name for path in EXAMPLES.glob("*.mlu")}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neuware") / "it's a home"
    assert opkiln_command("cncc", folder).exit_code == 0
    return folder


@pytest.mark.full
def test_the_stand_in_builds_a_program_that_reports_its_findings(home, tmp_path):
    command = [home / "bin" / "cncc", PROGRAMS / "findings.mlu", "-o", tmp_path / "x"]
    built = subprocess.run([*command, "--bang-mlu-arch=mtp_592", "-O3", "-lm"], capture_output=True)
    assert built.returncode == 0 and b"stand-in" in built.stderr
    right, wrong = (
        subprocess.run([tmp_path / "x", case], capture_output=True, text=True)
        for case in ("right_atomics", "overlapping_stores")
    )
    assert (right.returncode, right.stdout, right.stderr) == (0, "0 0\n", "")
    line = CASES["overlapping_stores"][0][2]
    assert wrong.returncode == 1 and f"findings.mlu:{line}: error: race" in wrong.stderr


@pytest.mark.full
def test_the_stand_in_compiles_files_one_by_one_and_any_compiler_links_them(home, tmp_path):
    # Both files of kernels have a `buffer` and a `fill` of their own.
    for name, value in (("first", 1), ("second", 20)):
        (tmp_path / f"{name}.mlu").write_text(
            f"""__nram__ int buffer[{value}];
            __mlu_func__ void fill() {{ buffer[{value} - 1] = {value}; }}
            __mlu_entry__ void {name}_kernel(int* x) {{ fill(); *x += buffer[{value} - 1]; }}
            void {name}(int* x) {{ {name}_kernel<<<{{1, 1, 1}}, cnrtFuncTypeBlock, 0>>>(x); }}"""
        )
    (tmp_path / "main.cpp").write_text(
        """#include <cnrt.h>
        typedef unsigned short half;
        void first(int*), second(int*);
        int main() {
          int *x, sum;
          cnrtMalloc((void**)&x, 4), cnrtMemset(x, 0, 4), first(x), second(x);
          cnrtMemcpy(&sum, x, 4, cnrtMemcpyDevToHost), printf("%d", sum);
        }"""
    )
    cncc, archs = home / "bin" / "cncc", ("--bang-mlu-arch=mtp_592", "--bang-mlu-arch=mtp_613")
    vendors = (f"-I{home}/include", f"-L{home}/lib64", "-lcnrt", f"-Wl,-rpath,{home}/lib64")
    for command in (
        [cncc, "-c", "first.mlu", "second.mlu", *archs],
        [cncc, "first.o", "second.mlu", "main.cpp", "-o", "by_cncc", "-lstdc++"],
        [*find_compiler().command, "main.cpp", "first.o", "second.o", *vendors, "-o", "by_cxx"],
    ):
        subprocess.run(command, cwd=tmp_path, check=True)
    for program in ("by_cncc", "by_cxx"):
        assert subprocess.check_output([tmp_path / program]) == b"21"


def test_the_line_for_the_path_holds_after_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert f"export PATH={tmp_path}/sim/bin:" in opkiln_command("cncc", "sim").stdout


def test_the_stand_in_never_replaces_a_real_compiler(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "cncc").write_text("real")
    with pytest.raises(OpkilnError, match="is not the stand-in"):
        stand_in.install(tmp_path)
    assert (tmp_path / "bin" / "cncc").read_text() == "real"


@pytest.mark.full
def test_the_backend_goes_through_cncc_and_cnrt_which_doctor_does_not_take_for_hardware(home):
    script(
        """
        from opkiln.backends import runtime_for
        from opkiln.backends.checking import checking
        from opkiln.workbench.support.toolchains import why_no_mlu

        assert type(runtime_for("bang", torch.device("cpu"))).__name__ == "CnrtRuntime"
        x, wide = torch.randn(50, 70), torch.zeros(50, 80)
        with checking() as reports:
            ok.relu(x.T, backend="bang", out=wide[:, 3:73].T)
        assert torch.equal(wide[:, 3:73], x.relu()) and not wide[:, 73:].any()
        assert reports[0].measured_us > 0
        assert ok.relu(x, backend="bang", out=x).min() == 0
        assert "no cncc" in why_no_mlu()
        """,
        NEUWARE_HOME=home,
    )
