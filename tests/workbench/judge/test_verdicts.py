"""Right solutions are accepted, and the classic mistakes are named."""

import json

import pytest
from helpers import ROOT, opkiln_command

from opkiln import OpkilnError
from opkiln.sim.staging import MOST_BYTES, Program
from opkiln.workbench.judge import folder, problems, verdict

EXAMPLES = ROOT / "examples" / "judge"
HARDER = [problem.name for problem in problems.PROBLEMS if problem.binding and not problem.is_easy]
# Triton's compiler is slow, so the quick suite has it compile only one of them.
SOLVED = [
    pytest.param(
        problem, path, marks=[pytest.mark.full] * (path.name[:2] in ("02", "08", "14", "16"))
    )
    for problem, path in folder.solutions_in(EXAMPLES)
]
WHERE = [True, pytest.param(False, marks=pytest.mark.gpu)]


def test_there_is_an_example_for_each_easy_problem():
    easy = [problem for problem in problems.PROBLEMS if problem.is_easy]
    assert [problem for problem, _ in folder.solutions_in(EXAMPLES)] == easy


@pytest.mark.parametrize("simulate", WHERE)
@pytest.mark.parametrize("problem, path", SOLVED, ids=lambda x: x.name)
def test_the_examples_are_accepted(problem, path, simulate, judge_small):
    judgement = judge_small(problem, Program(path), simulate)
    assert (judgement.verdict, judgement.findings) == ("accepted", [])
    assert simulate or path.suffix == ".mlu" or judgement.timings


@pytest.mark.full
@pytest.mark.parametrize("name", ["swiglu", "reverse-array", *HARDER])
def test_textbook_solutions_are_accepted(textbook, name):
    judgement = verdict.judge(problems.named(name), textbook(name), simulate=True)
    assert judgement.verdict == "accepted"
    warnings = {"reverse-array": ["bad-launch"], "reduction": ["unzeroed-output"]}
    assert [finding.kind for finding in judgement.findings] == warnings.get(name, [])


@pytest.mark.parametrize(
    "name, mistake, outcome, case, words",
    [
        ("vector-add", 1, "runtime-error", "N=1", "a bounds check is missing"),
        ("vector-add", 2, "wrong-answer", "N=33", "the tail is unwritten, from element 32"),
        ("vector-add", 3, "wrong-answer", "N=1", "off by a factor of 2"),
        ("color-inversion", 1, "wrong-answer", "width=1, height=1", "alpha is inverted"),
        ("rgb-to-grayscale", 1, "wrong-answer", "width=2, height=1", "read as RGBA"),
        ("swiglu", 1, "wrong-answer", "N=2", "the gate is on the wrong half"),
        ("reverse-array", 1, "wrong-answer", "N=2", "swapped twice"),
        ("matmul", 1, "wrong-answer", "M=1, N=2, K=1", "B is read with a row stride of N"),
        ("matmul", 2, "wrong-answer", "M=2, N=2, K=2", "transposed"),
        ("matmul", 3, "wrong-answer", "M=1, N=1, K=1", "half or TF32"),
        ("conv1d", 1, "wrong-answer", "input_size=2, kernel_size=2", "the kernel is flipped"),
        ("softmax", 1, "wrong-answer", "large values", "an overflow in exp"),
        ("reduction", 1, "wrong-answer", "N=8195, whole numbers", ""),
        ("max-pool-2d", 1, "wrong-answer", "N=2, C=3, H=7", "FLT_MIN"),
        ("causal-attention", 1, "wrong-answer", "M=3, d=4", "not divided by the square root"),
    ],
)
def test_classic_mistakes(judge_small, textbook, name, mistake, outcome, case, words):
    judgement = judge_small(problems.named(name), textbook(name, MISTAKE=mistake), simulate=True)
    assert judgement.verdict == outcome and case in judgement.case
    assert words in (judgement.pattern or "")


@pytest.mark.full
def test_old_styles_of_triton_and_pytorch(judge_text):
    raw = judge_text(
        "reduction",
        """
        import torch, triton, triton.language as tl

        configs = [triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 4096})]

        @triton.autotune(configs, key=[], reset_to_zero=["y"])
        @triton.jit
        def total(x, y, n, BLOCK: tl.constexpr):
            x = x.to(tl.pointer_type(tl.float32))
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.atomic_add(y, tl.sum(tl.load(x + at, mask=at < n)))

        @triton.jit
        def add(part, y):
            tl.atomic_add(y.to(tl.pointer_type(tl.float32)), tl.load(part))

        def solve(x_ptr: int, y_ptr: int, n: int):
            part = torch.zeros(1, device="cuda").cuda().to("cuda:0")
            assert part.is_cuda and isinstance(x_ptr, int)
            total[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x_ptr, part, n)
            add[(1,)](part, y_ptr)
            torch.cuda.synchronize()
        """,
    )
    assert (raw.verdict, [each.kind for each in raw.findings]) == ("accepted", ["unzeroed-output"])
    flat = """
        import torch.nn.functional as F
        def solve(x, y, N, C, H, W, k, s, p):
            y.copy_(F.max_pool2d(x.view(N, C, H, W), k, s, p).flatten())
        """
    assert judge_text("max-pool-2d", flat).verdict == "accepted"
    shaped = flat.replace("x.view(N, C, H, W)", "x").replace(".flatten()", "")
    assert judge_text("max-pool-2d", shaped).verdict == "accepted"


@pytest.mark.full
def test_triton_findings_name_their_line(judge_text):
    source = (EXAMPLES / "08-sigmoid.triton.py").read_text()
    (finding,) = judge_text("sigmoid", source.replace("at, inside))", "at))")).findings
    assert (finding.kind, finding.line) == ("out-of-bounds", 12)
    source = (EXAMPLES / "16-matmul.triton.py").read_text()
    judgement = judge_text("matmul", source.replace(', input_precision="tf32x3"', ""))
    (finding,) = judgement.findings
    assert (judgement.verdict, finding.kind, finding.line) == (
        "wrong-answer",
        "reduced-precision",
        17,
    )


@pytest.mark.parametrize(
    "body, outcome, words",
    [
        ("tl.store(y + tl.arange(0, 3), 0.0)", "compile-error", "power of 2"),
        ("tl.store(y, tl.load(x) + tl.program_id(0))", "runtime-error", "race"),
        pytest.param(
            "a = tl.load(x + tl.zeros((16, 4096), tl.int32))\n"
            "    tl.store(y, tl.sum(tl.dot(a, a.T)))",
            "runtime-error",
            "shared memory",
            marks=pytest.mark.full,
        ),
    ],
)
def test_triton_meets_the_real_compiler_and_the_cards_limits(judge_text, body, outcome, words):
    kernel = f"import triton, triton.language as tl\n@triton.jit\ndef kernel(x, y):\n    {body}\n"
    judgement = judge_text("relu", f"{kernel}def solve(x, y, n): kernel[(2,)](x, y)")
    assert judgement.verdict == outcome and words in judgement.message


SOLVE = 'extern "C" void solve(const float* x, float* y, int n)'


@pytest.mark.parametrize(
    "suffix, text, outcome, words, line",
    [
        (".cu", "void other() {}", "compile-error", "there is no solve", None),
        (".cu", "void solve(float* x, int n) {}", "compile-error", "float* output, int N)", None),
        (".cu", f"{SOLVE} {{\n nothing; }}", "compile-error", "solution.cu:2", None),
        (".cu", f"{SOLVE} {{\n *(volatile int*)8 = n; }}", "runtime-error", "it crashed", 2),
        (".cu", f"{SOLVE} {{\n y[0] = x[0]; }}", "runtime-error", "with status 1", 2),
        (".cu", f"{SOLVE} {{\n for (;;) {{}} }}", "timeout", "time limit of 2 s", None),
        (".cu", f'{SOLVE} {{ for (;;) printf("%9999d", n); }}', "runtime-error", "16 MiB", None),
        (".mlu", f"{SOLVE} {{}}", "wrong-answer", "1 of 1 elements", None),
        (".py", "def other(): pass", "compile-error", "def solve(input, output, N)", None),
        (".py", "def solve(x, y): pass", "compile-error", "wrong parameters", None),
        (".py", "\n\ndef solve(:", "compile-error", "solution.py:1", None),
        (".py", "import no_such_module", "compile-error", "solution.py:1", None),
        (".py", "def solve(x, y, n):\n 1 / 0", "runtime-error", "ZeroDivisionError", 2),
        (".py", "def solve(x, y, n):\n while True: pass", "timeout", "time limit", 2),
        (".py", "import os\ndef solve(x, y, n): os._exit(0)", "runtime-error", "status 0", None),
    ],
)
def test_bad_solutions(judge_text, suffix, text, outcome, words, line):
    judgement = judge_text("relu", text, suffix, seconds=2 if outcome == "timeout" else 60)
    assert judgement.verdict == outcome and words in judgement.message
    assert line is None or judgement.findings[0].line == line


@pytest.mark.parametrize("name", ["09-silu.cu", "11-swiglu.triton.py"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "gbk", "utf-16"])
def test_files_as_people_save_them(tmp_path, name, encoding):
    text = (EXAMPLES / name).read_text().replace(".\n", "\u3002\u5411\u91cf\n", 1)
    path = tmp_path / "my \u4f5c\u4e1a" / name.upper()
    path.parent.mkdir()
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    result = opkiln_command("judge", name[3:].partition(".")[0].upper(), path, "--sim", "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (0, "accepted")


def test_bad_usage(tmp_path):
    (tmp_path / "huge.cu").write_bytes(b" " * (MOST_BYTES + 1))
    for arguments, words in [
        (("judge", "relu", tmp_path / "huge.cu"), "larger than 4 MiB"),
        (("judge", "vectoradd", EXAMPLES / "01-vector-add.cu"), "did you mean 'vector-add'"),
        (("judge", "simple-inference", EXAMPLES / "01-vector-add.cu"), "PyTorch only"),
        (("judge", tmp_path), "is named after a problem"),
        (("problems", "relu", "--starter", "rust"), "cuda, triton, pytorch, bang"),
    ]:
        error = opkiln_command(*arguments).exception
        assert isinstance(error, OpkilnError) and words in str(error)


@pytest.mark.parametrize("language", ["cuda", "triton", "pytorch", "bang"])
def test_a_starter_runs_and_is_wrong(judge_text, language):
    text = opkiln_command("problems", "GEMM_fp16", "--starter", language).stdout
    judgement = judge_text("gemm-fp16", text, {"cuda": ".cu", "bang": ".mlu"}.get(language, ".py"))
    assert (judgement.language, judgement.pattern) == (
        language,
        "nothing was written to the output",
    )


def test_a_folder_of_starters(tmp_path):
    assert opkiln_command("problems", "--init", tmp_path, "--starter", "pytorch").exit_code == 0
    solved, failed = tmp_path / "10-value-clipping.pytorch.py", tmp_path / "06-relu.pytorch.py"
    solved.write_text((EXAMPLES / solved.name).read_text())
    failed.write_text("def solve(x, y, n): y.copy_(x)")
    reworded = tmp_path / "01-vector-add.pytorch.py"
    reworded.write_text(reworded.read_text().replace("# vector-add:", "# An older statement:"))
    assert (
        f"{len(problems.PROBLEMS)} were there"
        in opkiln_command("problems", "--init", tmp_path, "--starter", "pytorch").stdout
    )
    result = opkiln_command("judge", tmp_path, "--sim", "--json")
    document = json.loads(result.stdout)
    assert [document[state] for state in ("solved", "failed", "untouched")] == [1, 1, 96]
    assert result.exit_code == 1 and document["results"][5]["verdict"] == "wrong-answer"


@pytest.mark.full
def test_an_overrun_of_scratch_memory_is_not_called_a_missing_bounds_check(judge_text):
    text = """
        __global__ void keep(const float* x, float* kept) { kept[blockIdx.x] = x[blockIdx.x]; }
        __global__ void add(float* kept, float* y, int n) {
          for (*y = 0; n--;) *y += kept[n];
        }
        void solve(const float* x, float* y, int n) {
          static float* kept;
          if (!kept) cudaMalloc(&kept, 4 * n);
          keep<<<n, 1>>>(x, kept), add<<<1, 1>>>(kept, y, n);
        }
        """
    judgement = judge_text("reduction", text, ".cu")
    assert (judgement.findings[0].kind, judgement.pattern) == ("out-of-bounds", None)


def test_each_of_several_outputs_is_judged(judge_text):
    text = """
        def solve(logits, weights, experts, M, E, k):
            best, at = logits.topk(k)
            weights.copy_(best.softmax(1)), experts.copy_(at%s)
        """
    assert judge_text("moe-topk-gating", text % "").verdict == "accepted"
    assert judge_text("moe-topk-gating", text % ".flip(1)").message.startswith("topk_indices: ")


def test_a_case_is_retried_in_a_new_process_after_a_crash(judge_text):
    """The list stands for a GPU's context, which refuses every call after an illegal address."""
    text = """
        faults = []
        def solve(a, b, c, n):
            if c.dim() == 2 or faults:
                faults.append(n)
                raise RuntimeError("an illegal memory access was encountered")
            c.copy_((a + b).flatten())
        """
    assert judge_text("matrix-add", text).verdict == "accepted"


@pytest.mark.gpu
def test_an_illegal_address_on_a_gpu_is_a_runtime_error(judge_text):
    text = """
        import triton
        import triton.language as tl
        @triton.jit
        def far(y):
            tl.store(y + (1 << 40), 1.0)
        def solve(x, y, n):
            far[(1,)](y)
        """
    judgement = judge_text("relu", text, simulate=False)
    assert judgement.verdict == "runtime-error" and "illegal" in judgement.message


def test_pytorch_may_use_streams_and_events_without_a_gpu(judge_text):
    text = """
        import torch
        def solve(x, y, n):
            side, done = torch.cuda.Stream(), torch.cuda.Event()
            with torch.cuda.stream(side):
                y.copy_(x.relu())
                done.record()
            done.synchronize()
        """
    assert judge_text("relu", text).verdict == "accepted"


@pytest.mark.parametrize(
    "text",
    [
        "def solve(x, y, n):\n with torch.cuda.graph(torch.cuda.CUDAGraph()): y.copy_(x.relu())",
        pytest.param(
            "from torch.cuda import CUDAGraph\ngraph = CUDAGraph()", marks=pytest.mark.full
        ),
        pytest.param(
            "side = torch.cuda.Stream()\ndef solve(x, y, n): x.to_sparse()", marks=pytest.mark.full
        ),
    ],
    ids=["graph", "graph on import", "sparse"],
)
def test_what_the_simulated_gpu_lacks_is_not_judged(judge_text, text):
    with pytest.raises(OpkilnError, match=r"cannot judge .*solution\.py:3: .*the simulated GPU"):
        judge_text("relu", f"import torch\n{text}")


@pytest.mark.parametrize(
    "stored, words", [("y", "memory that nothing wrote"), ("spare", "nothing was written")]
)
def test_a_result_made_from_unwritten_memory_is_not_called_unwritten(judge_text, stored, words):
    text = f"""
        import torch, triton
        import triton.language as tl
        @triton.jit
        def relu(x, y, spare, n):
            at = tl.program_id(0) * 256 + tl.arange(0, 256)
            nothing = 0 * tl.load(spare + at, mask=at < n)
            tl.store({stored} + at, tl.maximum(tl.load(x + at, mask=at < n), 0) + nothing, at < n)
        def solve(x, y, n):
            relu[(triton.cdiv(n, 256),)](x, y, torch.empty_like(x), n)
        """
    assert words in judge_text("relu", text).pattern
