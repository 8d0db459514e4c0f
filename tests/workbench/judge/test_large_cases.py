"""With no GPU, large cases run as far as a counted budget allows, and the rest is reported."""

import pytest

from opkiln import OpkilnError
from opkiln.workbench.judge import problems
from opkiln.workbench.judge.problem import ProblemCase

COPY = """
    __global__ void copy(const float* A, float* B, int N) {
      size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x;
      if (i < size_t(N) * N) B[i] = A[i];
    }
    void solve(const float* A, float* B, int N) { copy<<<%s>>>(A, B, N); }
    """
PRODUCT = """
    __global__ void multiply(const float* A, const float* B, float* C, int M, int N, int K) {
      int row = blockIdx.y, column = blockIdx.x * 32 + threadIdx.x;
      float sum = 0;
      if (column >= K) return;
      for (int i = 0; i < N; ++i) sum += A[%s(row) * N + i] * B[i * K + column];
      C[row * K + column] = sum;
    }
    void solve(const float* A, const float* B, float* C, int M, int N, int K) {
      multiply<<<dim3((K + 31) / 32, M), 32>>>(A, B, C, M, N, K);
      %s
    }
    """
TRITON = """
    import triton, triton.language as tl

    @triton.jit
    def relu(x, y, n):
        at = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(y + at, tl.maximum(tl.load(x + at %% %d, at < n), 0.0), at < n)

    def solve(x, y, n):
        relu[(triton.cdiv(n, 64),)](x, y, n)
    """


@pytest.fixture
def judge(judge_text):
    def at_sizes(name, text, *sizes, suffix=".cu", **settings):
        cases = [problems.named(name).cases()[0], *map(ProblemCase, sizes)]
        return judge_text(name, text, suffix, cases=cases, **settings)

    return at_sizes


def test_the_last_case_is_the_usual_size():
    assert all(problem.cases()[-1].size == problem.timed[0] for problem in problems.PROBLEMS)


@pytest.mark.parametrize(
    "launch, outcome, words",
    [
        ("N, N", "runtime-error", "bad-launch"),
        ("min(N * N, 4096), 256", "wrong-answer", "unwritten"),
    ],
)
@pytest.mark.full
def test_a_launch_that_fails_only_at_a_large_size(judge, launch, outcome, words):
    judgement = judge("matrix-copy", COPY % launch, (1024,), (1025,))
    assert (judgement.verdict, judgement.case, judgement.largest) == (outcome, "N=1025", "N=1024")
    assert words in f"{judgement.message} {judgement.pattern}"


@pytest.mark.parametrize(
    "cast, then, outcome, words",
    [
        ("", "", "accepted", "only sampled rows"),
        ("uint8_t", "", "wrong-answer", "in row"),
        ("", "multiply<<<1, N>>>(A, B, C, M, N, K);", "runtime-error", "bad-launch"),
        ("", "cudaMemcpy(C, C + 1, 0, cudaMemcpyDeviceToDevice);", "accepted", "too much work"),
        ("", "float x; cudaMemcpy(&x, C, 4, cudaMemcpyDeviceToHost);", "accepted", "too much work"),
    ],
)
@pytest.mark.full
def test_a_product_past_the_budget(judge, cast, then, outcome, words):
    judgement = judge("matmul", PRODUCT % (cast, then), (1024, 2048, 1024))
    assert judgement.verdict == outcome and judgement.largest == "M=1, N=1, K=1"
    assert words in f"{judgement.message} {judgement.left_out}"


@pytest.mark.parametrize(
    "wrap, outcome",
    [pytest.param(2**30, "accepted", marks=pytest.mark.full), (2**19, "wrong-answer")],
)
def test_sampled_programs_of_a_triton_kernel(judge, wrap, outcome):
    judgement = judge("relu", TRITON % wrap, (2**20,), suffix=".py")
    assert judgement.verdict == outcome
    assert "sampled blocks" in str(judgement.left_out) or "were checked" in judgement.message


@pytest.mark.full
@pytest.mark.parametrize(
    "before, after",
    [
        ("y.fill_(7)", ""),
        ("", "y.nan_to_num_(7)"),
        ("right, x = x, x + 1", "relu[(triton.cdiv(n, 64),)](right, y, n)"),
    ],
)
def test_a_sampled_launch_is_not_judged_if_it_is_not_the_only_writer(judge, before, after):
    text = (TRITON % 2**30).replace("        relu[", f"        {before}\n        relu[")
    judgement = judge("relu", f"{text}    {after}", (2**20,), suffix=".py")
    assert judgement.verdict == "accepted" and judgement.left_out


@pytest.mark.full
def test_nothing_is_accepted_unchecked(judge_text):
    with pytest.raises(OpkilnError, match="no case can be judged"):
        judge_text("relu", TRITON % 2**30, cases=[ProblemCase((2**20,))])


def test_a_late_maximum_is_tried_at_a_large_size(judge_text):
    early = "def solve(x, y, n):\n e = (x - x[:8192].max()).exp()\n y.copy_(e / e.sum())"
    judgement = judge_text("softmax", early, cases=None)
    assert judgement.verdict == "wrong-answer" and "large values" in judgement.case


def test_the_sites_tolerance_is_named_only_if_it_would_accept(judge_text):
    close = "def solve(x, y, n): y.copy_(x.sigmoid() + 5e-6 * (n < %d or 9))"
    strict = judge_text("sigmoid", close % 10**6)
    assert (strict.verdict, strict.case, strict.site_accepts) == ("wrong-answer", "N=1", True)
    assert judge_text("sigmoid", close % 10**6, site_tolerance=True).verdict == "accepted"
    assert not judge_text("sigmoid", close % 999).site_accepts
    assert judge_text("sigmoid", close % 999, site_tolerance=True).case == "N=1023"
