"""`opkiln new`, `opkiln export`, and packages of operators."""

import re
import subprocess
import tomllib
from pathlib import Path

import pytest
import torch
from helpers import ROOT, opkiln_command, python, random, script

import opkiln as ok
from opkiln.sim.cuda.toolkit import find_nvcc

OWN = ROOT / "tests" / "kernels" / "own.cu"


def installed(package, site):
    """What pip would leave: the entry point, and the package on the path."""
    entries = tomllib.loads((package / "pyproject.toml").read_text())["project"]["entry-points"]
    (metadata := site / f"{package.name}-0.1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Name: {package.name}\nVersion: 0.1.0\n")
    rows = (f"[{group}]\n{n} = {v}\n" for group, each in entries.items() for n, v in each.items())
    (metadata / "entry_points.txt").write_text("".join(rows))
    return ":".join(map(str, (Path(ok.__file__).parents[1], site, package)))


EVERY_COMMAND = """
    from typer.testing import CliRunner
    from opkiln.cli import app

    def command(words):
        result = CliRunner().invoke(app, words.split())
        assert result.exit_code == 0, (words, result.exception, result.output)
        return result.output

    every = "--backend cpu --backend cuda --backend triton --backend bang --dtype f32"
    assert command(f"check {NAMES} {every}").count(" ok") >= 8
    command(f"bench {NAMES.split()[0]} --shape 64x64")
    command(f"explain {NAMES.split()[0]} --shape 64x64 --sim")
    """


@pytest.mark.parametrize("like", ["relu", pytest.param("trace", marks=pytest.mark.full)])
def test_a_new_package_works_at_once(tmp_path, monkeypatch, like):
    monkeypatch.chdir(tmp_path)
    assert opkiln_command("new", "my_op", "--like", like).exit_code == 0
    code = """
    assert "saved" in command("tune my_op --shape 64x64 --budget 1")
    from my_op import my_op
    x = torch.randn(3, 5, 5, requires_grad=True)
    compiled = torch.compile(my_op, fullgraph=True, backend="aot_eager")
    eager, traced = (torch.autograd.grad(f(x).sum(), x)[0] for f in (my_op, compiled))
    assert eager.any() and torch.equal(eager, traced)
    """
    path = installed(tmp_path / "my_op", tmp_path)
    script(f"    NAMES = 'my_op'{EVERY_COMMAND}{code}", PYTHONPATH=path, OPKILN_TUNING_DIR=tmp_path)


@pytest.mark.full
def test_lists_of_tensors_in_and_out(tmp_path):
    code = """
    from concat_split import concat, split
    x = torch.randn(4, 6, requires_grad=True)
    f = lambda x: concat(split(x, [1, 2, 3], 1)[::-2], -1)
    for each in (f, torch.compile(f, fullgraph=True, backend="aot_eager")):
        assert torch.equal(each(x), x[:, [3, 4, 5, 0]])
        assert torch.autograd.grad(each(x).sum(), x)[0][0].tolist() == [1, 0, 0, 1, 1, 1]
    """
    path = installed(ROOT / "examples" / "concat_split", tmp_path)
    script(f"    NAMES = 'concat split'{EVERY_COMMAND}{code}", PYTHONPATH=path)


def test_bad_names_and_existing_folders_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "setup.py").write_text("mine")
    for arguments, words in [
        (("new", "../up"), "no name for an operator"),
        (("new", "class"), "no name for an operator"),
        (("new", "softmax"), "is taken"),
        (("new", "fine", "--like", "matmul"), "relu, trace"),
        (("new", "mine"), "nothing is overwritten"),
        (("export", OWN, "mine"), "nothing is overwritten"),
    ]:
        assert words in str(opkiln_command(*arguments).exception)
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "setup.py"]


def test_the_authoring_names_are_documented():
    from opkiln import authoring

    page = (ROOT / "docs" / "writing-operators.md").read_text()
    assert [name for name in authoring.__all__ if f"`{name}`" not in page] == []


def test_an_exported_extension_runs_and_checks_its_arguments(tmp_path):
    assert opkiln_command("export", OWN, tmp_path).exit_code == 0
    assert "opkiln" not in "".join(path.read_text() for path in tmp_path.iterdir())
    m, (a, b, c) = ok.load(tmp_path / "kernels.cu", tmp_path / "binding.cpp"), random(3, 300)
    m.solve(a, b, c, 300)
    m.scale(2, 1, 1, 256, 1, 1, 0, c, 0.5, 300)
    assert torch.equal(c, (a + b) / 2) and m.twice(4) == 8
    for arguments, words in [
        ((a.double(), b, c, 1), "a must be Float"),
        ((a, b, c, 2**31), "range"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            m.solve(*arguments)


@pytest.mark.full
@pytest.mark.skipif(
    not (find_nvcc() and torch.version.cuda), reason="needs nvcc and a CUDA PyTorch"
)
def test_an_exported_extension_builds_with_pytorch(tmp_path):
    opkiln_command("export", OWN, tmp_path)
    # PyTorch looks for the toolkit beside nvcc, which may be a script that calls the real one.
    steps = subprocess.run([find_nvcc(), "--dryrun", "x.cu"], capture_output=True, text=True).stderr
    home = Path(re.search(r"_HERE_=(.*)", steps)[1]).parent
    settings = {"CUDA_HOME": str(home), "TORCH_CUDA_ARCH_LIST": "9.0"}
    built = python("setup.py", "build_ext", "--inplace", cwd=tmp_path, **settings)
    assert built.returncode == 0, built.stdout[-3000:] + built.stderr[-3000:]
    done = python("-c", "import torch, own; x = torch.ones(1); own.solve(x, x, x, 1)", cwd=tmp_path)
    assert "a must be a CUDA tensor" in done.stderr
