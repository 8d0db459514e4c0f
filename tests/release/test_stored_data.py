"""The files that a release wrote keep opening, and keep their meaning."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from helpers import BY_NAME, ROOT, opkiln_command, script
from release import documents, exported, packages, tuned_calls

from opkiln.core import registry


def is_of(op, released_name):
    """Only a gradient operator may have been renamed, and then any gradient stands for it."""
    return op.name == released_name if released_name in BY_NAME else op.base.endswith("_grad")


def follows(planned, parameters):
    """Tell whether a plan was changed by these parameters, which may have been renamed since."""
    tuned = planned.plan.tuned or {}
    if sorted(tuned.values()) != sorted(parameters.values()):
        return False
    if any(tuned[name] != parameters[name] for name in tuned.keys() & parameters.keys()):
        return False
    return planned.plan.steps != planned.variant.plan(replace(planned.call, tuned={})).steps


def plans_by_every_variant(name, arguments, backend):
    """Variants may have been renamed, so each one of the operator and its gradient is tried."""
    op = BY_NAME[name]
    family = [each for each in BY_NAME.values() if each.base.removesuffix("_grad") == op.base]
    names = (variant.name for each in family for variant in registry.variants(each, backend))
    for variant in dict.fromkeys(names):
        yield from tuned_calls.planned(op, arguments, backend, variant)


@pytest.mark.parametrize("backend", tuned_calls.TARGETS)
def test_every_saved_winner_is_found_and_obeyed(release, backend, monkeypatch):
    monkeypatch.setenv("OPKILN_TUNING_DIR", str(release / "tuning"))
    calls = json.loads((release / "tuned_calls.json").read_text())
    winners = {
        f"{winner['op']} {backend} {winner['variant']}": winner
        for file in (release / "tuning").iterdir()
        for winner in json.loads(file.read_text())["winners"]
        if winner["backend"] == backend
    }
    assert winners and winners.keys() == {name for name in calls if name.split()[1] == backend}
    # The release saved this parameter for the forward pass too, but only the gradient read it.
    winners.get("rms_norm cuda held", {}).get("parameters", {}).pop("resident", None)
    lost = [
        name
        for name, winner in winners.items()
        if not any(
            is_of(planned.op, winner["op"]) and follows(planned, winner["parameters"])
            for planned in plans_by_every_variant(*calls[name], backend)
        )
    ]
    assert lost == []


@pytest.mark.parametrize("backend", ["cpu", "bang"])
def test_a_saved_benchmark_can_be_compared_with(release, backend, tmp_path):
    line = f"bench relu --backend {backend} --shape 4096"
    saved = json.loads((release / "bench.json").read_text())
    saved["devices"] = json.loads(documents.printed_by(line))["devices"]  # This machine's name.
    (tmp_path / "old.json").write_text(json.dumps(saved))
    result = opkiln_command(*line.split(), "--json", "--compare", tmp_path / "old.json")
    (change,) = json.loads(result.stdout)["changes"]
    default = next(row for row in saved["results"] if row["backend"] == backend)["entries"][0]
    assert change["old_us"] == (default["median_us"] or default["estimated_us"])


def test_saved_results_stay_whole_when_their_rows_meet_newer_cases(release, tmp_path):
    shutil.copytree(release / "batch", tmp_path, dirs_exist_ok=True)
    result = opkiln_command("judge", "--batch", tmp_path / "class.csv", "--json")
    summary = json.loads(result.stdout)
    assert summary["verdicts"] == {"accepted": 1, "wrong-answer": 1}
    name = "class.results.jsonl"
    assert (tmp_path / name).read_bytes().startswith((release / "batch" / name).read_bytes())


def test_batch_results_keep_their_fields(release, tmp_path):
    def fields_in(folder):
        lines = (folder / "class.results.jsonl").read_text().splitlines()
        return documents.fields_of({"lines": list(map(json.loads, lines))})

    no_results = shutil.ignore_patterns("*.jsonl")
    shutil.copytree(release / "batch", tmp_path, dirs_exist_ok=True, ignore=no_results)
    opkiln_command("judge", "--batch", tmp_path / "class.csv", "--jobs", 1, "--sim")
    assert documents.broken_fields(fields_in(release / "batch"), fields_in(tmp_path)) == []


def test_an_exported_program_loads_and_runs(release):
    program = torch.export.load(release / "model.pt2")
    called = {str(node.target) for node in program.graph.nodes}
    assert {"opkiln.attention.stats", "opkiln.max_pool2d.taps"} <= called
    x = exported.example().flip(-1)
    torch.testing.assert_close(program.module()(x), exported.expected(x))


@pytest.mark.parametrize(
    "backend",
    ["cpu", *(pytest.param(each, marks=pytest.mark.full) for each in ("cuda", "triton", "bang"))],
)
def test_the_packages_that_it_started_pass_their_checks(release, backend, tmp_path):
    shutil.unpack_archive(release / "packages.zip", tmp_path)
    names = [f"old_{like}" for like in packages.MODELS]
    code = f"""
        import {", ".join(names)}
        from opkiln.cli import app
        app(["check", *{names}, "--backend", "{backend}", "--dtype", "f32", "--json"])
    """
    path = ":".join(map(str, (ROOT / "src", *(tmp_path / name for name in names))))
    results = json.loads(script(code, PYTHONPATH=path).stdout)["results"]
    assert {row["op"] for row in results if row["passed"]} == set(names)
