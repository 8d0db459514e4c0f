"""Pretrained models through the examples, more than one process, and `bench --models`."""

import json
import runpy
import sys
from pathlib import Path

import numpy
import pytest
import torch
from helpers import ROOT, opkiln_command, python

from opkiln.workbench.bench import models, tasks

EXAMPLES, PICTURE = ROOT / "examples" / "models", ROOT / "docs" / "explain.png"


@pytest.fixture
def example(monkeypatch, capsys):
    """Run a script in this process, which has PyTorch loaded, and return what it printed."""

    def example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return example


@pytest.mark.parametrize(
    "package, name, command, op",
    [
        ("timm", "timm/resnet18.a1_in1k", ["classify.py", PICTURE], "max_pool2d"),
        ("transformers", "HuggingFaceTB/SmolLM2-135M-Instruct", ["generate.py"], "swiglu"),
    ],
)
def test_a_pretrained_model_answers_the_same(example, package, name, command, op):
    pytest.importorskip(package)
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(name, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub does not give {name}: {type(error).__name__}")
    lines = dict(line.split(": ", 1) for line in example(*command).splitlines())
    assert lines["accelerated"] == lines["plain"] and len(lines["plain"]) > 30
    assert op in lines["taken"]


def test_the_picture_example(example, tmp_path):
    images, operations = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageOps")
    example("picture.py", PICTURE, tmp_path / "small.png")
    gray = numpy.array(operations.invert(images.open(PICTURE).convert("RGB")).convert("L"), float)
    expected = torch.max_pool2d(torch.from_numpy(gray)[None], 2)[0].numpy()
    assert abs(numpy.asarray(images.open(tmp_path / "small.png")) - expected).max() <= 1


def test_ddp_and_fsdp2_give_the_same_losses():
    launcher = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    loopback = "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    program = Path(__file__).with_name("distributed.py")
    done = python(*launcher.split(), *loopback.split(), program, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout.splitlines()[-1])
    for (plain, _), *accelerated in (results["DDP"], results["FSDP2"]):
        assert plain[-1] < plain[0]
        assert accelerated == [[pytest.approx(plain, rel=1e-5), ["swiglu"]]] * 2


def test_bench_models(monkeypatch):
    pytest.importorskip("transformers")
    tiny = {**tasks.MODELS["llama-small"][1], "num_hidden_layers": 1, "vocab_size": 64}
    steps = ("training", "inference", "generate")
    chosen = [tasks.Task("tiny", torch.float32, step, (1, 64)) for step in steps]
    chosen[2] = chosen[2]._replace(new_tokens=2)
    monkeypatch.setitem(tasks.MODELS, "tiny", ("LlamaForCausalLM", tiny))
    monkeypatch.setitem(tasks.TASKS, "cpu", chosen)
    monkeypatch.setitem(models.timing._SECONDS_PER_MODEL, "cpu", 0.01)
    result = opkiln_command("bench", "--models", "--backend", "cpu", "--json")
    assert result.exit_code == 0, result.exception
    records = json.loads(result.stdout)["models"]
    assert [each["taken"] for each in records] == [["rms_norm", "rope", "swiglu"]] * 3
    entries = [entry for each in records for entry in each["entries"]]
    assert all(entry["speedup"] > 0 and entry["first_step_s"] > 0 for entry in entries)
    misspelt = opkiln_command("bench", "--models", "--backend", "cpu", "tyni")
    assert "unknown model" in str(misspelt.exception)

    monkeypatch.setattr("opkiln.ops.rms_norm.takeover.rms_norm", lambda x, weight, eps: x * weight)
    result = opkiln_command("bench", "--models", "--backend", "cpu", "--json")
    assert {each["entries"][1]["status"] for each in json.loads(result.stdout)["models"]} == {
        "wrong"
    }
