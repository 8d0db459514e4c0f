"""A wheel holds all that a clone does, so it works far from one."""

import zipfile

import pytest
from helpers import EXAMPLES, ROOT, opkiln_command, python


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder): path.read_bytes()
        for path in files
        if not any(part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts)
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel unpacked, as pip would leave it."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    done = python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_has_every_file_of_the_package(site):
    assert contents(ROOT / "src" / "opkiln").keys() <= contents(site / "opkiln").keys()


def test_the_wheel_writes_every_example(site, tmp_path):
    done = python("-m", "opkiln", "examples", cwd=tmp_path, PYTHONPATH=site)
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "examples") == contents(EXAMPLES)


def test_examples_that_were_edited_are_not_overwritten(tmp_path):
    assert opkiln_command("examples", tmp_path).exit_code == 0
    edited, deleted = tmp_path / "tutorial" / "wrong.cu", tmp_path / "tutorial" / "right.cu"
    edited.write_text("mine")
    deleted.unlink()
    assert opkiln_command("examples", tmp_path).stdout.startswith("Wrote 1 files")
    assert edited.read_text() == "mine" and deleted.exists()
    assert "cannot write to" in str(opkiln_command("examples", edited).exception)
