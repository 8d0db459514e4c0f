import re
from pathlib import Path

import pytest
from helpers import python

import opkiln as ok

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/operators.md", "docs/bang.md", "docs/writing-operators.md"]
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
