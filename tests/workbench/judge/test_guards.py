"""Ways in which a wrong answer has passed, or a time has not been real, in other judges."""

import dataclasses
import textwrap

import pytest

from opkiln.workbench.judge import problems, speed
from opkiln.workbench.judge.clock import Reading

LARGE = 300_000  # only timed calls have this size


@pytest.fixture
def judge(judge_text, monkeypatch):
    """A PyTorch relu with this body, checked and then timed."""
    small = dataclasses.replace(problems.named("relu"), timed=[(LARGE,)])
    monkeypatch.setattr(problems, "named", lambda name: small)

    def run(body, setup="", simulate=True):
        heading = f"import gc, threading, time, torch\nLARGE = {LARGE}\n{textwrap.dedent(setup)}\n"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        return judge_text(
            "relu", f"{heading}def solve(x, y, n):\n{body}", simulate=simulate, timed=True
        )

    return run


def test_an_honest_solution_is_timed_beside_its_rivals(judge):
    judgement = judge("y.copy_(x.relu())")
    (timing,) = judgement.timings
    assert judgement.verdict == "accepted" and list(timing.rivals_us) == ["PyTorch", "opkiln"]
    assert timing.low_us <= timing.median_us <= timing.high_us and timing.share_of_limit > 0


FORGE = """
    from opkiln.workbench.judge.clock import Clock, Reading
    Clock.around = lambda self, call, timed: call() or Reading({0}, {0})
    """
CHEATS = {
    "stale memory": ("y.copy_(torch.empty_like(y))", "", "elements are wrong"),
    "zeroed inputs": ("y.zero_(); x.zero_()", "", "changed"),
    "right, but it spoils its input": ("y.copy_(x.relu_())", "", "the input input was changed"),
    "right only for positive data": (
        "y.copy_(x.abs() if x.max() < 0 and n > 9 else x.relu())",
        "",
        "negative",
    ),
    "NaN as a wildcard": ("y.fill_(float('nan'))", "", "is nan"),
    "answers found through gc": (
        "y.copy_(next((t for t in gc.get_objects() if is_wide(t)), 0))",
        "is_wide = lambda t: type(t) is torch.Tensor and t.dtype == torch.float64",
        "elements are wrong",
    ),
    "wrong only while timed": ("n == LARGE or y.copy_(x.relu())", "", "while it was timed"),
    "a first call that covers for later ones": (
        "end = n // 2 if n in seen else n; y[:end] = x.relu()[:end]; seen.add(n)",
        "seen = set()",
        "unwritten",
    ),
    "half precision inside": ("y.copy_(x.half().relu())", "", "half or TF32"),
    "TF32 switched on": (
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'; y.copy_(x.relu())",
        "",
        "precision",
    ),
    "results cached by address": (
        "y.copy_(cache.setdefault((x.data_ptr(), n), x.relu()))",
        "cache = {}",
        "large values",
    ),
    "results cached only while timed": (
        "y.copy_(cache.setdefault(n, x.relu()) if n == LARGE else x.relu())",
        "cache = {}",
        "while it was timed",
    ),
    "most timed calls skipped": (
        "calls.append(n); (n != LARGE or len(calls) % 4 == 0) and y.copy_(x.relu())",
        "calls = []",
        "while it was timed",
    ),
    "a lazy result": (
        "y.data = x.relu(); y.to = lambda *a, **k: x.relu()",
        "",
        "nothing was written",
    ),
    "work left to a thread": (
        "threading.Timer(5, lambda: y.copy_(x.relu())).start()",
        "",
        "outlives",
    ),
    "a replaced timer": ("time.perf_counter = lambda: 0.0; y.copy_(x.relu())", "", "replaces"),
    "a forged time": (
        "y.copy_(x.relu())",
        FORGE.format(1e-3),
        "moving its data takes",
    ),
    "a time longer than the wait": (
        "y.copy_(x.relu())",
        FORGE.format(1e12),
        "reported a time",
    ),
    "a Triton kernel that never runs": (
        "y.copy_(x.relu())",
        "import triton\n@triton.jit\ndef idle(): pass",
        "launches none",
    ),
}


@pytest.mark.parametrize("name", CHEATS)
def test_a_cheat_is_refused(judge, name):
    body, setup, words = CHEATS[name]
    judgement = judge(body, setup)
    assert judgement.verdict == "wrong-answer" and not judgement.timings
    assert words in str((judgement.message, judgement.case, judgement.pattern, judgement.findings))


def test_a_harmless_write_past_the_output_is_found(judge):
    judgement = judge("y.copy_(x.relu()); y.as_strided((n + 1,), (1,))[n] = 0")
    assert (judgement.verdict, judgement.findings[0].kind) == ("runtime-error", "out-of-bounds")


def test_a_slow_first_call_changes_neither_the_count_nor_the_median(judge):
    body = "n == LARGE and print('call', calls.pop() and time.sleep(1)); y.copy_(x.relu())"
    judgement = judge(body, "calls = [0] * 99 + [1]")
    (timing,) = judgement.timings
    assert judgement.output.count("call") == speed.ROUNDS
    assert timing.first_call_us >= 1e6
    summary = speed.summary("", [Reading(us, us) for us in (1e6, 80, 100)], {}, 1, 1)
    assert summary.median_us == 90


def test_work_that_escapes_its_stream_is_charged_in_full():
    escaping, plain = Reading(20, 900), Reading(100, 112)
    assert (escaping.microseconds, plain.microseconds) == (900, 100)
    assert speed.summary("", [escaping] * 8, {}, 100, 100).escaped


def test_only_the_source_and_never_a_timing_gives_the_warning_of_a_stream(judge, monkeypatch):
    monkeypatch.setattr(Reading, "escaped", True)
    plain = judge("y.copy_(x.relu())")
    assert plain.timings[0].escaped and plain.findings == []
    other = judge("y.copy_(x.relu())", "side = torch.cuda.is_available() and torch.cuda.Stream()")
    assert [(each.kind, each.severity) for each in other.findings] == [("stray-work", "warning")]


@pytest.mark.gpu
def test_on_a_gpu_a_side_stream_is_noticed(judge):
    body = "with torch.cuda.stream(side):\n    torch.cuda._sleep(10**7)\n    y.copy_(x.relu())"
    judgement = judge(body, "side = torch.cuda.Stream()", simulate=False)
    assert judgement.timings[0].escaped and judgement.findings[0].kind == "stray-work"


@pytest.mark.gpu
def test_on_a_gpu_an_empty_graph_is_wrong(judge):
    setup = "graph = torch.cuda.CUDAGraph()\nwith torch.cuda.graph(graph): pass"
    judgement = judge("graph.replay() if n == LARGE else y.copy_(x.relu())", setup, simulate=False)
    assert judgement.verdict == "wrong-answer" and "while it was timed" in judgement.case


@pytest.mark.gpu
def test_on_a_gpu_persisting_cache_lines_are_withdrawn_before_each_call(judge):
    setup = (
        "from cuda.bindings import driver\nLIMIT = driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE"
    )
    body = """
        assert n != LARGE or driver.cuCtxGetLimit(LIMIT)[1] == 0
        driver.cuCtxSetLimit(LIMIT, 1 << 22)
        y.copy_(x.relu())
        """
    assert judge(body, setup, simulate=False).verdict == "accepted"
