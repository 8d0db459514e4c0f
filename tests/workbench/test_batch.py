"""`opkiln judge --batch`."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import opkiln_command

import opkiln
from opkiln.sim.staging import Program
from opkiln.workbench.batch.results import ResultsFile
from opkiln.workbench.batch.sheet import Sheet
from opkiln.workbench.batch.task import Task, judged, judged_elsewhere
from opkiln.workbench.judge import problems

RIGHT = "def solve(x, y, n):\n    y.copy_(x * x.sigmoid())\n"
WRONG = "def solve(x, y, n):\n    y.copy_(x)\n"
OPKILN = [sys.executable, "-m", "opkiln"]
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(opkiln.__file__).parents[1])}


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("problem,file,who\nrelu,a b.py,李\n", "utf-8"),
        ("Week 3;;\r\n\r\n FILE ;Problem;who\r\n;;\r\na b.py;relu;李\r\n", "utf-8-sig"),
        ('sep=,\nproblem, file, who\n"relu", "a b.py",李', "gbk"),
        ("Problem\tFile\twho\t\nrelu\ta b.py\t李\t\nproblem\tfile\twho\n", "utf-16"),
    ],
)
def test_sheets_as_spreadsheets_save_them(tmp_path, text, encoding):
    (tmp_path / "x.CSV").write_bytes(text.encode(encoding))
    (line,) = Sheet(tmp_path / "x.CSV")
    assert (line.problem, line.file, line.columns) == ("relu", "a b.py", {"who": "李"})


@pytest.mark.parametrize(
    "text, words",
    [
        ("", "needs a header"),
        ("task,path\nrelu,a.py", "it begins 'task,path'"),
        ("problem,file\n,,\n", "no solutions"),
        ("problem,file,File\n", "two columns"),
        ('problem,file\nrelu,a.py\nrelu,"b.py\nrelu,c.py\n', "x.csv:3: the quotes"),
    ],
)
def test_bad_sheets(tmp_path, text, words):
    (tmp_path / "x.csv").write_text(text)
    assert words in str(opkiln_command("judge", "--batch", tmp_path / "x.csv").exception)
    assert [path.name for path in tmp_path.iterdir()] == ["x.csv"]


def test_results_are_never_damaged(tmp_path):
    path, whole = tmp_path / "r.jsonl", '{"schema": 1, "key": "a", "verdict": "accepted"}'
    for text in (whole, whole + "\n", whole + '\n{"sch', whole + "\n" + whole[:30]):
        path.write_text(text)
        with ResultsFile(path) as results, pytest.raises(opkiln.OpkilnError, match="another batch"):
            ResultsFile(path)
        assert results.latest["a"].verdict == "accepted" and path.read_text() == whole + "\n"
    for text in ("my notes", "problem,file\n", whole.replace("1", "2")):
        path.write_text(text)
        with pytest.raises(opkiln.OpkilnError, match=r"no result of a batch|newer"):
            ResultsFile(path)
        assert path.read_text() == text


@pytest.mark.full
def test_a_killed_batch_resumes_with_none_lost_or_doubled(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "right.py").write_text(RIGHT)
    (tmp_path / "wrong.py").write_text(WRONG)
    rows = [r"SiLU,in\right.py"] * 8 + ["silu,wrong.py", "silu,absent.py", "sliu,wrong.py"]
    sheet, results = tmp_path / "x.csv", tmp_path / "x.results.jsonl"
    sheet.write_text("\n".join(["problem,file", *rows]))
    command = ["judge", "--batch", sheet, "--jobs", "1", "--json"]
    with subprocess.Popen([*OPKILN, *command], env=ENVIRONMENT) as batch:
        wait_until(lambda: results.exists() and results.stat().st_size)
        batch.kill()
    assert len(records(results)) < len(rows)
    result = opkiln_command(*command)
    expected = {"accepted": 8, "wrong-answer": 1, "not-judged": 2}
    assert result.exit_code == 2 and json.loads(result.stdout)["verdicts"] == expected
    assert sorted(each["line"] for each in records(results)) == list(range(2, 13))
    sheet.write_text("\n".join(["problem,file", *rows[-2::-1]]))
    (tmp_path / "absent.py").write_text(RIGHT)
    result = opkiln_command(*command)
    assert result.exit_code == 1 and json.loads(result.stdout)["resumed"] == 9
    assert [(r["file"], r["verdict"]) for r in records(results)[11:]] == [("absent.py", "accepted")]


class HerePool:
    """Judges in this process, which is quicker than starting workers."""

    size = 1

    def __init__(self, *_):
        self.submit = lambda task: ThreadPoolExecutor(1).submit(judged, task)
        self.close = lambda: None


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    """Judge a batch of one row again, and return every verdict in its results."""
    monkeypatch.setattr("opkiln.cli.batch.LocalPool", HerePool)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)

    def run(text, *options, file="a.py"):
        (tmp_path / "x.csv").write_text(f"problem,file\nsilu,{file}\n")
        (tmp_path / file).write_text(text)
        result = opkiln_command("judge", "--batch", tmp_path / "x.csv", "--sim", "--json", *options)
        verdicts = [each["verdict"] for each in records(tmp_path / "x.results.jsonl")]
        assert json.loads(result.stdout)["verdicts"] == {verdicts[-1]: 1}
        return verdicts

    return run


def test_the_last_line_is_the_present_verdict(rerun, monkeypatch):
    for text in (WRONG, RIGHT, WRONG, WRONG):
        verdicts = rerun(text)
    assert verdicts == ["wrong-answer", "accepted", "wrong-answer"]
    assert len(rerun(WRONG, "--tolerance", "site")) == 4
    monkeypatch.setattr("opkiln.workbench.batch.run._edition", lambda: "other cases")
    assert len(rerun(WRONG, "--tolerance", "site")) == 5


def test_an_untimed_verdict_does_not_stand_for_a_timed_one(rerun):
    assert [len(rerun(WRONG, *flags)) for flags in (["--untimed"], ["--untimed"], [])] == [1, 1, 2]


def test_a_timeout_is_tried_again_only_with_more_time(rerun):
    slow = f"import time\ntime.sleep(1)\n{RIGHT}"
    assert rerun(slow, "--timeout", 0.2) == rerun(slow, "--timeout", 0.1) == ["timeout"]
    assert rerun(slow) == ["timeout", "accepted"]


@pytest.mark.parametrize(
    "complaint",
    [
        "cc1plus: fatal error: closing out.ii: No space left on device",
        "g++: fatal error: cannot execute 'cc1plus': execvp: No such file or directory",
        "",
    ],
)
def test_a_broken_compiler_is_not_the_students_fault(rerun, tmp_path, monkeypatch, complaint):
    (tmp_path / "cxx").write_text(f'#!/bin/sh\necho "{complaint}"\nexit 1\n')
    (tmp_path / "cxx").chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("CXX", str(tmp_path / "cxx"))
        assert rerun("", file="a.cu") == rerun("", file="a.cu") == ["not-judged"]
    assert rerun("", file="a.cu") == ["not-judged", "compile-error"]


def test_a_full_disk_under_a_solution_is_not_its_fault(rerun):
    assert rerun("with open('/dev/full', 'w') as file: file.write('x')") == ["not-judged"]


def test_fast_p_counts_right_and_faster_rows_among_all(tmp_path, monkeypatch):
    outcomes = iter(
        [("accepted", 2.0), ("accepted", 0.6), ("wrong-answer", 9.0), ("timeout", None)]
    )

    def timed(_):
        return dict(zip(("verdict", "speedup"), next(outcomes), strict=True))

    monkeypatch.setattr("opkiln.cli.batch.LocalPool", HerePool)
    monkeypatch.setitem(globals(), "judged", timed)
    (tmp_path / "a.py").write_text(RIGHT)
    (tmp_path / "x.csv").write_text("problem,file\n" + "silu,a.py\n" * 4)
    for resumed in (0, 4):
        summary = json.loads(
            opkiln_command("judge", "--batch", tmp_path / "x.csv", "--json").stdout
        )
        assert summary["resumed"] == resumed
        assert list(summary["fast_p"].values()) == [0.5, 0.5, 0.25, 0.25, 0.25, 0]


@pytest.mark.full
def test_sources_travel_with_their_task(tmp_path):
    files = {
        tmp_path / "a" / "x.cu": '#include "../h.cuh"\n',
        tmp_path / "h.cuh": "void solve(const float* x, float* y, int n) { oops; }\n",
        tmp_path / "x.py": "from beside import solve\n",
        tmp_path / "beside.py": RIGHT,
    }
    (tmp_path / "a").mkdir()
    for path, text in files.items():
        path.write_text(text)
    tasks = [
        Task.of(problems.named("silu"), Program(p), {"simulate": True})
        for p in files
        if p.stem == "x"
    ]
    for path in files:
        path.unlink()
    broken, right = map(judged_elsewhere, tasks)
    assert right["verdict"] == "accepted" and right["file"] == str(tmp_path / "x.py")
    assert broken["verdict"] == "compile-error" and "h.cuh:1" in broken["message"]


@pytest.fixture
def cluster():
    pytest.importorskip("ray")
    with tempfile.TemporaryDirectory() as home, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        # With no such file Ray asks the clouds' metadata addresses where it is, reporting or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        on_loopback = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
        environment = {**ENVIRONMENT, **on_loopback, "HOME": home, "RAY_TMPDIR": home}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        options = (
            f"--head --block --port={port} --num-cpus=2 --num-gpus=0 --include-dashboard=false"
        )
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", *options.split()]
        start.append(f"--object-store-memory={2**27}")
        with subprocess.Popen(start, env=environment, start_new_session=True) as head:
            try:
                ready = Path(home, "ray", "ray_current_cluster")
                wait_until(lambda: ready.exists() or head.poll() is not None)
                assert ready.exists()
                yield f"127.0.0.1:{port}", environment
            finally:
                head.terminate()  # it stops the cluster's processes


def ancestors(pid):
    while pid > 1:
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        yield pid


@pytest.mark.full
def test_on_ray_a_killed_workers_task_runs_again(tmp_path, cluster):
    address, environment = cluster
    note = tmp_path / "pid"
    (tmp_path / "right.py").write_text(RIGHT)
    (tmp_path / "slow.py").write_text(
        f"import os, pathlib, time\nnote = pathlib.Path({str(note)!r})\n"
        f"if not note.exists():\n    note.write_text(str(os.getpid()))\n    time.sleep(50)\n{RIGHT}"
    )
    (tmp_path / "x.csv").write_text("problem,file\nsilu,slow.py\n" + "silu,right.py\n" * 3)
    command = [*OPKILN, "judge", "--batch", tmp_path / "x.csv", "--ray", address]
    with subprocess.Popen(command, env=environment) as batch:
        wait_until(lambda: batch.poll() is not None or (note.exists() and note.read_text()))
        _, worker, *_ = ancestors(int(note.read_text()))
        assert Path(f"/proc/{worker}/cmdline").read_bytes().startswith(b"ray::")
        os.kill(worker, signal.SIGKILL)
    assert batch.returncode == 0
    assert sorted(each["line"] for each in records(tmp_path / "x.results.jsonl")) == [2, 3, 4, 5]
