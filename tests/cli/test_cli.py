import ctypes.util
import json
import sys

import pytest
from helpers import python

from opkiln.cli import main
from opkiln.workbench.bench import runner as benching
from opkiln.workbench.support.selection import shape_named


@pytest.fixture
def opkiln(monkeypatch, capsys):
    def invoke(line):
        monkeypatch.setattr(sys, "argv", ["opkiln", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return invoke


def document(result):
    status, out, _ = result
    parsed = json.loads(out)
    assert (status, parsed["schema"]) == (0, 1)
    return parsed


@pytest.mark.full
def test_python_dash_m_from_another_folder(tmp_path):
    done = python("-m", "opkiln", "list", "SOFTMAX", cwd=tmp_path)
    assert done.returncode == 0 and "cluster" in done.stdout


@pytest.mark.parametrize("command", ["", "run", "bench", "cache info"])
def test_help_shows_no_value_for_a_flag(opkiln, command):
    status, out, _ = opkiln(f"{command} --help")
    assert status == 0 and "--help" in out and "bool" not in out.lower()


def test_list(opkiln):
    records = document(opkiln("list fnv1a --json"))["kernels"]
    naive = {"op": "fnv1a", "backend": "cuda", "variant": "naive", "layout": "strided"}
    assert {**naive, "dtypes": ["int32", "uint32"]} in records


def test_doctor_runs_a_kernel(opkiln):
    items = {item["name"]: item for item in document(opkiln("doctor --json"))["items"]}
    assert items["cpu"]["ok"] and "verified" in items["cpu"]["detail"]
    assert items["cpu threads"]["ok"]
    assert "Linux is the supported system" in opkiln("doctor")[1]


def test_doctor_reports_a_missing_compiler(opkiln, monkeypatch):
    monkeypatch.setenv("CXX", "[bold]nothing")
    status, out, _ = opkiln("doctor")
    assert status == 0 and "CXX='[bold]nothing'" in out


def test_doctor_reports_a_pytorch_without_openmp(opkiln, monkeypatch):
    monkeypatch.setattr("opkiln.core.torch_private.extension_file", ctypes.util.find_library("m"))
    items = {item["name"]: item for item in document(opkiln("doctor --json"))["items"]}
    assert not items["cpu threads"]["ok"] and "one thread" in items["cpu threads"]["detail"]


def test_check(opkiln, device):
    line = f"check relu_grad --dtype f32 --backend {device.type}"
    report = document(opkiln(f"{line} --json"))
    assert report["ok"] and {"default", "naive"} < {r["variant"] for r in report["results"]}
    assert opkiln(line)[1].rstrip().endswith("cases passed, 0 failed")


def test_bench(opkiln, device):
    line = f"bench softmax --shape 64x100 --variants --backend {device.type}"
    (row,) = document(opkiln(f"{line} --json"))["results"]
    default, *others = row["entries"]
    pytorch = next(entry for entry in others if entry["name"] == "PyTorch")
    assert (row["shape"], default["default"]) == ([64, 100], True)
    assert row["bytes"] == 2 * 6400 * {"float32": 4, "bfloat16": 2}[row["dtype"]]
    assert "naive" in {entry["variant"] for entry in others}
    assert default["low_us"] <= default["median_us"] <= default["high_us"]
    assert default["speedup"] <= pytorch["median_us"] / default["median_us"]
    assert "softmax float32 64x100 backward" in opkiln(f"{line} --backward --dtype F32")[1]


@pytest.mark.parametrize(
    "line, words",
    [
        ("list sofmax", "did you mean 'softmax'"),
        ("check nothing", "unknown operator 'nothing'"),
        ("check relu --backend tpu", "unknown backend 'tpu'"),
        ("check fnv1a --dtype f32", "nothing to check"),
        ("bench relu --dtype f99", "unknown dtype 'f99'"),
        ("bench relu --shape 4xx4", "cannot read the shape '4xx4'"),
        ("bench relu --shape 0", "positive sizes"),
        ("bench --shape 4", "needs an operator"),
        ("bench swiglu --shape 4x7", "must be even"),
        ("bench relu --shape 2^50", "pass a smaller --shape"),
        ("bench fnv1a --backward", "nothing to time"),
        ("bench --nonsense", "No such option"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(opkiln, line, words):
    status, out, err = opkiln(line)
    assert (status, out) == (2, "") and words in err


@pytest.mark.parametrize(
    "text, shape",
    [("4X5", (4, 5)), ("(4, 5)", (4, 5)), ("2^10x3", (1024, 3)), ("25M", (25_000_000,))],
)
def test_shapes_as_people_write_them(text, shape):
    assert shape_named(text) == shape


@pytest.mark.parametrize("is_lost", [False, True])
def test_a_peer_that_raises_is_recorded_unless_it_took_the_gpu_along(opkiln, monkeypatch, is_lost):
    def faulty(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(benching, "library_peers", lambda *_: {"Other": faulty})
    monkeypatch.setattr(benching, "_gpu_is_lost", lambda: is_lost)
    result = opkiln("bench relu --backend cpu --shape 64 --json")
    if is_lost:
        assert result[0] == 2 and "Other faulted on the GPU" in result[2]
    else:
        assert document(result)["results"][0]["entries"][-1]["status"] == "failed"
