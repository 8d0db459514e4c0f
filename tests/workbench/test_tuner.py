"""`opkiln tune`, the file that it saves, `warm` and `cache`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ROOT, opkiln_command, random

import opkiln as ok
from opkiln.core import tuning
from opkiln.core.call import Target
from opkiln.dispatch.direct import forget_plans
from opkiln.dispatch.planning import recording
from opkiln.workbench.support.selection import shapes_named

SIMULATED = Target("bang")
KEY = tuning.Key("relu", "bang", "pipelined", "float32", "4096")
# What a first release wrote. Every later one must read it.
FORMAT_1 = """{"format": 1, "device": "simulated", "winners": [{"op": "relu", "backend": "bang",
"variant": "pipelined", "dtype": "float32", "shape_class": "4096", "parameters": {"tasks": 12}}]}"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_TUNING_DIR", str(tmp_path))
    forget_plans()
    yield tmp_path / "simulated.json"
    forget_plans()


def tasks_of_relu(size=4000):
    forget_plans()
    with recording() as planned:
        ok.relu(random(size), backend="bang")
    return planned[0].plan.steps[0].grid[0]


def tune(*arguments):
    result = opkiln_command("tune", *arguments, "--json")
    assert result.exception is None, result.exception
    return json.loads(result.stdout)["results"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_winner_serves_its_class_of_shapes(file, encoding):
    file.write_bytes(FORMAT_1.replace("\n", "\r\n").encode(encoding))
    assert (tasks_of_relu(4000), tasks_of_relu(2100), tasks_of_relu(1000)) == (12, 12, 1)
    result = opkiln_command("bench", "relu", "--backend", "bang", "--shape", "3000")
    assert "(tuned)" in result.stdout and "tasks=12" in result.stdout


@pytest.mark.parametrize("parameters", ['"tasks": 13', '"tile": 32768', '"no such": 1'])
def test_a_winner_that_no_longer_fits_is_passed_over(file, parameters):
    file.write_text(FORMAT_1.replace('"tasks": 12', parameters))
    assert tasks_of_relu() == 2


@pytest.mark.parametrize("text", [FORMAT_1[:-9], FORMAT_1.replace('t": 1', 't": 2'), "[]", ""])
def test_a_damaged_or_newer_file_warns_once_and_is_never_overwritten(file, text):
    file.write_text(text)
    with pytest.warns(UserWarning, match="runs untuned") as caught:
        assert (tasks_of_relu(), tasks_of_relu()) == (2, 2)
    assert len(caught) == 1
    with pytest.raises(ok.OpkilnError, match="never overwritten"):
        tuning.save(KEY, SIMULATED, {})
    assert file.read_text() == text


def test_tuners_that_save_at_once_lose_nothing(file):
    keys = [KEY._replace(shape_class=str(size)) for size in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: tuning.save(key, SIMULATED, {"tasks": 1}), keys))
    assert len(json.loads(file.read_text())["winners"]) == 40


def test_a_search_is_ranked_by_the_estimate_and_resumes(file):
    arguments = ("softmax", "--backend", "bang", "--shape", "200x300")
    (first,) = tune(*arguments, "--budget", "0.001")
    (second,) = tune(*arguments, "--budget", "8")
    assert (len(first["trials"]), second["resumed"], second["strategy"]) == (1, 1, "Optuna")
    rule, *trials = second["trials"]
    best = min(trial["microseconds"] for trial in second["trials"] if trial["status"] == "ok")
    assert (
        second["estimated"]
        and 0.98 * second["winner"]["microseconds"] <= best <= rule["microseconds"]
    )
    assert all(t["status"] == "rejected" for t in trials if t["parameters"]["tile"] > 12000)
    assert (
        json.loads(file.read_text())["winners"][0]["parameters"] == second["winner"]["parameters"]
    )


def test_bad_candidates_are_recorded_and_skipped(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "kernels")
    from moody import tune_it

    result = tune_it()
    outcomes = {trial.parameters.get("mood"): trial.status for trial in result.trials}
    assert outcomes == {None: "ok", 0: "ok", 1: "wrong", 2: "failed", 3: "failed", 4: "timeout"}
    assert result.strategy == "exhaustive" and result.winner.parameters in ({}, {"mood": 0})


def test_sweeps_of_shapes():
    assert shapes_named(["2^3..2^5", "4x1k..100k:10"]) == [
        (8,),
        (16,),
        (32,),
        (4, 1000),
        (4, 10**4),
        (4, 10**5),
    ]
    assert shapes_named(["1..2x4..8"]) == [(1, 4), (2, 8)]
    for text in ("8..4", "1..", "1..8:1", "1..2x1..8"):
        with pytest.raises(ok.OpkilnError):
            shapes_named([text])


def test_warm_fills_the_cache_and_clear_leaves_everything_else(file, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path))
    file.write_text(FORMAT_1)
    (tmp_path / "host").mkdir()
    (tmp_path / "host" / "notes.txt").write_text("mine")
    warmed = opkiln_command(
        "warm", "leaky_relu", "--backend", "cpu", "--dtype", "f64", "--shape", "3x1x5", "--json"
    )
    assert json.loads(warmed.stdout)["kernels"] == {"cpu": 2}
    ok.fnv1a(torch.zeros(3, 5, 7, 2, dtype=torch.int32)[::2, ::2, ::2], variant="naive")
    assert json.loads(opkiln_command("cache", "info", "--json").stdout)["kinds"]["host"]["entries"]
    assert opkiln_command("cache", "clear").exit_code == 0
    assert sorted(path.name for path in tmp_path.rglob("*.*")) == ["notes.txt", "simulated.json"]
    assert json.loads(opkiln_command("cache", "info", "--json").stdout)["kinds"] == {}
