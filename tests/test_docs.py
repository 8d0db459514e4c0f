import re
import shlex
from pathlib import Path

import pytest
from helpers import opkiln_command, python

import opkiln as ok

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/operators.md",
        "docs/bang.md",
        "docs/frameworks.md",
        "docs/writing-operators.md",
    ],
)
def test_the_snippets_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert snippets
    for snippet in snippets:
        exec(snippet, {})


def test_every_public_name_is_documented():
    page = (ROOT / "docs" / "operators.md").read_text()
    assert [name for name in ok.__all__ if not re.search(rf"[`.]{name}[(`]", page)] == []


def test_the_performance_page_follows_the_saved_results():
    done = python(str(ROOT / "benchmarks" / "render.py"), "--check")
    assert done.returncode == 0, done.stderr


@pytest.mark.full
@pytest.mark.parametrize("page", ["README.md", "README.zh-CN.md"])
def test_the_commands_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    commands = re.findall(r"^\$ opkiln (.*)", (ROOT / page).read_text(), re.MULTILINE)
    assert commands
    for command in commands:
        result = opkiln_command(*shlex.split(command, comments=True))
        assert result.exit_code == 0, (command, result.output, result.exception)
