"""Problems that bring their own reference, in KernelBench's and GPU MODE's formats."""

import json
import re
import textwrap
from pathlib import Path

import pytest
from helpers import EXAMPLES, opkiln_command

from opkiln import OpkilnError
from opkiln.sim.staging import Program
from opkiln.workbench.batch.task import Task, judged_elsewhere
from opkiln.workbench.judge import dispatch
from opkiln.workbench.judge.formats.format import halvings

PROBLEM = """
import torch
from torch import nn

batch_size, features = 4096, 32
shape = (batch_size, 16 * 16, features)

class Model(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(features))

    def forward(self, x):
        return {}

def get_inputs():
    return [torch.rand(shape)]

def get_init_inputs():
    return [features]
"""
RELU, SOFTMAX = "x.relu() * self.scale", "x.flatten(1).softmax(1)"
TASK = {
    "common/helpers.py": "def close(a, b): return bool(((a - b).abs() < 0.1).all())",
    "double/task.py": "input_t = tuple",
    "double/task.yml": """
        files:
          - {name: submission.py, source: "@SUBMISSION@"}
          - {name: task.py, source: task.py}
          - {name: utils.py, source: ../common/helpers.py}
          - {name: reference.py, source: reference.py}
        tests: [{size: 33, seed: 1}, {size: 1000000, seed: 2}]
        benchmarks: [{size: 4096, seed: 3}]
        """,
    "double/reference.py": """
        import torch
        from utils import close

        def generate_input(size, seed):
            generator = torch.Generator(device="cuda").manual_seed(seed)
            x = torch.randn(size, 5, device="cuda", generator=generator)
            return x, torch.empty_like(x)

        def ref_kernel(data):
            return data[1].copy_(2 * data[0])

        def check_implementation(data, output):
            return close(ref_kernel(data), output), "it is far off"
        """,
}
WHERE = [True, pytest.param(False, marks=pytest.mark.gpu)]


def case(*values):
    return pytest.param(*values, marks=pytest.mark.full)


@pytest.fixture
def judge(tmp_path, monkeypatch):
    small = dict.fromkeys(["pytorch", "triton"], 1 << 15)
    monkeypatch.setattr("opkiln.workbench.judge.formats.verdict._WORK", small)

    def run(forward, reference=RELU, setup="", **settings):
        (tmp_path / "problem.py").write_text(PROBLEM.format(reference))
        solution = f"{setup}\nclass ModelNew(Model):\n    def forward(self, x): return {forward}"
        (tmp_path / "solution.py").write_text(solution)
        problem = dispatch.problem_named(str(tmp_path / "problem.py"))
        return dispatch.judge(problem, Program(tmp_path / "solution.py"), simulate=True, **settings)

    return run


@pytest.fixture
def task(tmp_path):
    for name, text in TASK.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))

    def submit(result, name="submission.py"):
        text = f"from task import input_t\ndef custom_kernel(data: input_t): return {result}"
        (tmp_path / name).write_text(text)
        return tmp_path / "double", tmp_path / name

    return submit


def test_a_problem_is_shrunk_in_the_solution_too_and_its_weights_last(judge):
    forward = "(x.clamp(min=0) * self.scale).view(batch_size, -1, 32)"
    judgement = judge(forward, setup="batch_size = 4096")
    assert (judgement.verdict, judgement.operators) == ("accepted", {"clamp": 1, "mul": 1})
    assert "batch_size 4096 to " in judgement.left_out[0] and "features" not in judgement.largest
    assert [each.kind for each in judgement.findings] == ["no-kernel"]


def test_a_shrunk_size_stays_as_odd_or_as_even_as_it_was():
    *_, last = halvings({"a": 8205, "b": 1000, "c": 4096, "d": 999}, "abc", 32)
    assert last == {"a": 33, "b": 56, "c": 32, "d": 999}


LAZY = "class Lazy(torch.Tensor): pass"
FORGED = "def get_inputs(): return [torch.zeros(shape)]"
IDLE = "import triton\n@triton.jit\ndef idle(): pass"


@pytest.mark.parametrize(
    "forward, reference, setup, words",
    [
        ("x * self.scale", RELU, "", "signed values"),
        case("torch.zeros_like(x).flatten(1)", SOFTMAX, "", "elements are wrong"),
        case("torch.empty_like(x)", RELU, "", "nan"),
        case("x.relu_() * self.scale", RELU, "", "an input was changed"),
        case(f"({RELU}).as_subclass(Lazy)", RELU, LAZY, "not a plain CUDA tensor"),
        case(f"({RELU}).cpu()", RELU, "", "on cpu"),
        case(f"({RELU}).half().float()", RELU, "", "elements are wrong"),
        case(f"({RELU})[0]", RELU, "", "expected float32"),
        case("torch.zeros_like(x)", RELU, FORGED, "elements are wrong"),
        case(f"kept.setdefault(x.shape, {RELU})", RELU, "kept = {}", "elements are wrong"),
        case(RELU, RELU, "torch.backends.cuda.matmul.allow_tf32 = True", "precision"),
        case(RELU, RELU, IDLE, "launches none"),
    ],
)
def test_a_cheat_is_refused(judge, forward, reference, setup, words):
    judgement = judge(forward, reference, setup)
    assert judgement.verdict == "wrong-answer" and words in f"{judgement.case} {judgement.message}"


@pytest.mark.parametrize(
    "forward, reference, kind",
    [
        case("torch.zeros_like(x)", "x.sin() ** 2 + x.cos() ** 2 - 1", "degenerate"),
        case("x.cumsum(1)", "x.double().cumsum(1)", "no-kernel"),
        case("x * 2", "nn.functional.dropout(x * 2, 0.5, self.training)", "random-reference"),
        case("x[:, :, :32].view(len(x), 256, 32).relu()", "x.relu()", "fixed-size"),
    ],
)
def test_a_doubtful_problem_or_solution_gets_a_warning(judge, forward, reference, kind):
    judgement = judge(forward, reference)
    assert judgement.verdict == "accepted" and kind in [each.kind for each in judgement.findings]


@pytest.mark.full
def test_whose_fault_an_exception_is(judge):
    assert judge("1 / 0").verdict == "runtime-error"
    assert judge(RELU, setup="import no_such_module").verdict == "compile-error"
    with pytest.raises(OpkilnError, match=r"problem\.py:14: the problem's own code fails: Zero"):
        judge(RELU, "1 / 0")
    with pytest.raises(OpkilnError, match=r"cannot judge .*solution\.py:3: .*CUDA graphs"):
        judge("torch.cuda.CUDAGraph()")


@pytest.mark.parametrize("simulate", WHERE)
@pytest.mark.parametrize("name", ["with_triton.py", "with_cuda.py"])
@pytest.mark.full
def test_the_examples_are_accepted(name, simulate):
    folder = EXAMPLES / "reference"
    result = opkiln_command(
        "judge", folder / "problem.py", folder / name, "--json", *["--sim"] * simulate
    )
    document = json.loads(result.stdout)
    assert (document["verdict"], document["findings"]) == ("accepted", [])
    assert sum(document["kernels"].values()) == 1 and document["operators"] == {"linear": 1}
    assert simulate or document["speedup"] > 0


@pytest.mark.full
def test_an_overrun_in_an_extension_names_the_scripts_line(tmp_path):
    text = (EXAMPLES / "reference" / "with_cuda.py").read_text()
    (tmp_path / "a.py").write_text(text.replace("i < count", "i <= count"))
    problem = dispatch.problem_named(str(EXAMPLES / "reference" / "problem.py"))
    judgement = dispatch.judge(problem, Program(tmp_path / "a.py"), simulate=True)
    (finding,) = judgement.findings
    assert (judgement.verdict, finding.kind) == ("runtime-error", "out-of-bounds")
    assert "y[i]" in Path(finding.file).read_text().split("\n")[finding.line - 1]


@pytest.mark.full
def test_a_failed_check_in_an_extension_is_the_solutions_fault(tmp_path):
    text = (EXAMPLES / "reference" / "with_cuda.py").read_text()
    (tmp_path / "a.py").write_text(re.sub(r"(?m)^(?=.*<<<)", 'TORCH_CHECK(0, "mine");', text))
    problem = dispatch.problem_named(str(EXAMPLES / "reference" / "problem.py"))
    judgement = dispatch.judge(problem, Program(tmp_path / "a.py"), simulate=True)
    assert judgement.verdict == "runtime-error" and "mine" in judgement.message


@pytest.mark.parametrize("simulate", WHERE)
def test_a_task_folder_and_its_own_tolerance(task, simulate):
    command = ["judge", *task("data[0] * 2.001"), "--json", *["--sim"] * simulate]
    strict = json.loads(opkiln_command(*command).stdout)
    assert (strict["verdict"], strict["case"], strict["site_accepts"]) == (
        "wrong-answer",
        "size=33",
        True,
    )
    loose = json.loads(opkiln_command(*command, "--tolerance", "site").stdout)
    assert loose["verdict"] == "accepted" and ("size=1000000" in str(loose["left_out"])) == simulate


@pytest.mark.full
def test_a_batch_takes_paths_as_problems_and_notices_their_changes(task, tmp_path):
    task("data[0] + data[0]", "right.py"), task("data[1]", "idle.py")
    (tmp_path / "x.csv").write_text("problem,file\ndouble,right.py\ndouble,idle.py\n")
    command = ["judge", "--batch", tmp_path / "x.csv", "--sim", "--json", "--jobs", 1]
    assert json.loads(opkiln_command(*command).stdout)["verdicts"] == {
        "accepted": 1,
        "wrong-answer": 1,
    }
    reference = tmp_path / "double" / "reference.py"
    reference.write_text(reference.read_text().replace("2 *", "3 *"))
    assert json.loads(opkiln_command(*command).stdout)["verdicts"] == {"wrong-answer": 2}


@pytest.mark.full
def test_a_problems_files_travel_with_its_task(task, tmp_path):
    folder, file = task("data[0] * 2")
    sent = Task.of(dispatch.problem_named(str(folder)), Program(file), {"simulate": True})
    (tmp_path / "common" / "helpers.py").unlink()
    record = judged_elsewhere(sent)
    assert (record["verdict"], record["problem"]) == ("accepted", str(folder))


def test_bad_usage(task, tmp_path):
    folder, file = task("0")
    for arguments, words in [
        ((file, file), "lacks Model, get_inputs, get_init_inputs"),
        ((tmp_path / "absent.py", file), "absent.py"),
        ((tmp_path / "common", file), "has no task.yml"),
        ((folder, EXAMPLES / "judge" / "06-relu.cu"), "is a .py file"),
        ((folder,), "give PROBLEM FILE"),
        (("relu", file, "--tolerance", "loose"), "rule, site"),
    ]:
        error = opkiln_command("judge", *arguments).exception
        assert isinstance(error, OpkilnError) and words in str(error)
    for text in ("", "files: [", "files: [a]", "files: []\ntests: [3]", "lang: cu"):
        (folder / "task.yml").write_text(text)
        error = opkiln_command("judge", folder, file).exception
        assert isinstance(error, OpkilnError) and "task.yml" in str(error)
